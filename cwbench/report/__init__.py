"""The static site of `cwbench report`, and the picture of `cwbench explain`.

From records alone, without torch: `views` sorts the boards into sheets, `overview` and `findings`
sum them up, and `site` writes it all with the templates in `page`. `scatter`, `curves`, `matrices`
and `importance` draw `exhibit`s with `charts`. `commands` says how to make a run again.

With a run reopened: `choosing` and `images` pick it, `viewer` looks at its network, and `panels`
and `explanation` draw what it saw.
"""
