"""Lists the sections that `measure.py` can measure, in the order in which it does."""

from sections import (
    calls,
    compiled,
    ggml_graphs,
    imported,
    networks,
    pictures,
    planning,
    released,
    single_ops,
    specialisation,
    startup,
    video,
)
from sections.run import Section

GPU_SECTIONS: dict[str, Section] = {
    "conv2d": single_ops.conv2d,
    "networks": networks.with_targets,
    "random": single_ops.random_layers,
    "matrix": single_ops.matrix_shares,
    "quantised": single_ops.quantised_products,
    "no-matrix": single_ops.without_matrices,
    "ops": single_ops.other_ops,
    "startup": startup.first_result,
    "video": video.overlap_and_memory,
    "specialisation": specialisation.against_twin,
    "other-networks": networks.others,
    "ggml-graphs": ggml_graphs.recorded_graphs,
    "pictures": pictures.against_release,
    "calls": calls.smallest,
    "released": released.no_loss,
    "dense": released.dense_layers,
    "imported": imported.pytorch_networks,
    "compiled": compiled.against_torch_compile,
}
CPU_SECTIONS: dict[str, Section] = {
    "conv2d": single_ops.conv2d,
    "networks": networks.with_targets,
    "onnx": imported.onnx_models,
}
# These time the host's own work, so a software driver serves as well as a GPU. They run only when named.
HOST_SECTIONS: dict[str, Section] = {"planning": planning.new_shape, "planning-depth": planning.depth}
