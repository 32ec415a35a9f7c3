"""Close work with torch. Every private API in use is here, with its reason, and all are tested.

support     the tested torch versions, and what happens when a private name is missing
autograd    tensors, modules, graph nodes and the engine
transforms  which of `torch.func`, Dynamo and export enclose a call
compiler    tracing and Inductor
messages    the wording of torch's errors
graphs      reading an autograd graph
saved       the tensors that a graph has saved, and saved-tensor hooks
fsdp        the state of a module that `fully_shard` has sharded
host        reading tensors into Python, also under `vmap`
interrupts  holding Ctrl-C back while state is changed
"""
