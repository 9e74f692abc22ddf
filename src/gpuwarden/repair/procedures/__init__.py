"""The kinds of repair, one file each. `gpuwarden.repair.procedure` has their interface."""
