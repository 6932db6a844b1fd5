import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

from cwbench.nn import output_at


@pytest.mark.parametrize("wrap", [lambda net: net, fx.symbolic_trace])
def test_the_pass_stops_at_the_module_and_keeps_the_graph(wrap, capsys):
    # The last layer has the wrong width, so running it would fail.
    net = wrap(nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(9, 1)))
    linear, x = net.get_submodule("0"), torch.randn(5, 3, requires_grad=True)
    output = output_at(net, linear, x)
    assert_close(output, linear(x))
    assert_close(torch.autograd.grad(output.sum(), x)[0], linear.weight.sum(0).expand(5, 3))
    assert not linear._forward_hooks
    assert not capsys.readouterr().err


def test_the_output_is_a_copy():
    net, x = nn.Identity(), torch.ones(2, 2)
    output_at(net, net, x).zero_()
    assert x.all()


def test_failures_leave_no_hook():
    linear, lstm = nn.Linear(3, 4), nn.LSTM(3, 4)
    with pytest.raises(ValueError, match="never reached"):
        output_at(nn.Identity(), linear, torch.zeros(1, 3))
    with pytest.raises(RuntimeError):
        output_at(linear, linear, torch.zeros(1, 5))
    with pytest.raises(ValueError, match="returns a tuple"):
        output_at(lstm, lstm, torch.zeros(1, 3))
    assert not linear._forward_hooks
