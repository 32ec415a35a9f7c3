"""Every private torch API that the package uses, each with the reason. All are tested.

support   the tested torch versions, and what happens when a private name is missing
autograd  tensors, modules, graph nodes, the engine, and the wording of torch's errors
compiler  tracing and Inductor
"""
