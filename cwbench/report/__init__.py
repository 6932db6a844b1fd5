"""The static site of `cwbench report`, and the picture of `cwbench explain`.

From records alone, without torch: `curves`, `matrices` and `importance` draw `exhibit`s in the
colours of `palette`, `choosing` picks the runs whose images are shown, and `site` writes it all.
With a run reopened: `viewer` looks at the network, and `panels` and `explanation` draw what it saw.
"""
