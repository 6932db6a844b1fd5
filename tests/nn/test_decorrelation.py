import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cwbench.nn import correlation_penalty
from cwbench.nn.decorrelation import label_correlation


@given(st.integers(0, 999))
def test_the_labels_correlation_equals_pandas_over_the_known_rows(seed):
    labels, known = np.random.default_rng(seed).random((2, 12, 4)) < [[[0.4]], [[0.8]]]
    expected = pd.DataFrame(np.where(known, labels, np.nan)).corr().fillna(0)
    found = label_correlation(torch.tensor(labels), torch.tensor(known))
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize(("correlation", "excess"), [(0, 0), (0.5, 0), (0.9, 0.4), (-0.2, 0.2)])
@pytest.mark.parametrize("sign", [1, -1])
def test_only_correlation_beyond_the_labels_own_is_penalised(correlation, excess, sign):
    labels = torch.tensor([[1, 1]] * 3 + [[0, 0]] * 3 + [[0, 1], [1, 0]]).bool()  # Correlation 0.5.
    labels[:, 1] ^= sign < 0
    covariance = torch.tensor([[4, 6 * sign * correlation], [6 * sign * correlation, 9.0]])
    assert correlation_penalty(labels)(covariance) == pytest.approx(excess**2, abs=1e-6)
