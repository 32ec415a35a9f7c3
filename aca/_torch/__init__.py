"""Every private torch API that the package uses, each with the reason. All are tested.

support   the tested torch versions, and what happens when a private name is missing
autograd  tensors, modules, graph nodes, the engine, and the wording of torch's errors
compiler  tracing and Inductor; import these names from the module itself
"""

from aca._torch.autograd import (  # noqa: F401
    MODULE_BUFFERS,
    MODULE_CONTENTS,
    MODULE_FORWARD_HOOKS,
    AccumulateGrad,
    StorageWeakRef,
    TorchDispatchMode,
    graph_is_retained,
    has_hooks,
    hooks_muted,
    is_freed_graph_error,
    is_no_grad_error,
    is_sharded_by_fsdp,
    is_view,
    is_vmap_error,
    module_attributes,
    next_node_number,
    node_number,
    parametrizations_cached,
    pull_back,
    release_saved_tensors,
    result_types,
    saved_by,
    saved_tensor_hooks_active,
    script_attribute_names,
    storage_id,
    transforms_active,
    versions,
)
from aca._torch.compiler import untraced  # noqa: F401
