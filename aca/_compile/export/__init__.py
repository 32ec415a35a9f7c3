"""A solve under `torch.export`.

solve       the batched loop as part of the exported graph
graph_loop  the `while` loop that this takes
transcript  an evaluation under export, written down so that it can be repeated with values
"""
