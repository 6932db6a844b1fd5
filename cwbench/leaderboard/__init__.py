"""From records to tables, without torch.

`sources` finds records, `grouping` sorts them into boards of comparable entries, `comparison`
says which of two entries is ahead, `tables` lays boards out, and `terminal`, `markup` and `flat`
write them.
"""
