"""Every private torch API that the package uses, each with the reason. All are tested.

support     the tested torch versions, and what happens when a private name is missing
autograd    tensors, modules, graph nodes and the engine
transforms  which `torch.func` transforms are active
messages    the wording of torch's errors
compiler    tracing and Inductor
"""
