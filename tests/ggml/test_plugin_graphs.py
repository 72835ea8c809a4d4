"""What the plugin tells the worker about graphs that ggml itself has built."""

import ctypes
import os
import zlib

import numpy as np
import pytest
from ggml.binding import CPU_DEVICE, F32, WEIGHTS_USAGE, Ggml, Layer
from ggml.running import events, on_linux, tool_folder

pytestmark = on_linux


def keys():
    return [event["key"] for event in events("compute")]


def visible_ops():
    return [[t["op"] for t in event["tensors"] if t["is_visible"]] for event in events("compute")]


def describes_a_layer():
    ggml = Ggml()
    layer = Layer(ggml, ggml.convolt())
    layer.check()
    (event,) = events("compute")
    weights, x, product, y = event["tensors"]
    assert event["nodes"] == [2, 3]
    assert [t["op"] for t in event["tensors"]] == ["NONE", "NONE", "MUL_MAT", "RELU"]
    assert (weights["type"], weights["ne"], weights["nb"]) == ("f32", [32, 32, 1, 1], [4, 128, 4096, 4096])
    assert (product["sources"], y["sources"], y["owner"]) == ([0, 1], [2], None)
    assert (weights["is_weight"], x["is_weight"]) == (True, False)
    assert event["checksums"] == [zlib.crc32(layer.matrix)]
    assert visible_ops() == [["RELU"]]

    ggml.backend_load_all()
    assert ggml.device_names().count("convolt") == 1
    ggml.backend_buffer_clear(layer.weights_buffer, 0)
    assert not ggml.get(layer.weights).any()
    ggml.backend_tensor_copy(layer.y, layer.x)
    np.testing.assert_array_equal(ggml.get(layer.x), layer.expected)
    ggml.backend_free(layer.backend)


@pytest.mark.parametrize(
    ("variable", "inside"),
    [("CONVOLT_WHISPER", "lib"), ("CONVOLT_GGML", ""), ("CONVOLT_GGML_1", "")],
    ids=["ggml-0.9", "ggml-0.12", "ggml-1.0"],
)
def test_each_layout_is_served(run_as_program, variable, inside):
    assert run_as_program(describes_a_layer, GGML_FOLDER=tool_folder(variable) / inside) == []


def changes_its_weights():
    ggml = Ggml()
    layer = Layer(ggml, ggml.convolt())
    doubling = ggml.graph(layer.context, ggml.add_inplace(layer.context, layer.weights, layer.weights))
    ggml.backend_view_init(ggml.graph_node(doubling, 0))

    def double():
        assert ggml.compute(layer.backend, doubling) == 0
        layer.matrix *= 2

    def zero(write):
        write()
        layer.matrix *= 0

    for change in (
        layer.set_weights,
        double,
        lambda: zero(lambda: ggml.backend_tensor_memset(layer.weights, 0, 0, layer.matrix.nbytes)),
        lambda: zero(lambda: ggml.backend_buffer_clear(layer.weights_buffer, 0)),
    ):
        layer.check()
        before = events("compute")
        change()
        layer.check()
        layer.check()
        first, second = events("compute")[-2:]
        assert first == second
        assert first["key"] not in [event["key"] for event in before]
        assert first["versions"] not in [event["versions"] for event in before]

    ggml.backend_buffer_free(layer.weights_buffer)
    Layer(ggml, layer.backend).check()
    assert keys().count(keys()[-1]) == 1
    assert len(events("forget")) == 1


def test_a_key_changes_with_its_weights_and_not_with_its_inputs(run_as_program):
    run_as_program(changes_its_weights)


def moves_and_edits_a_graph():
    ggml = Ggml()
    backend = ggml.convolt()

    def build(length=8):
        context = ggml.context()
        x = ggml.new_tensor_1d(context, F32, length)
        scaled = ggml.scale(context, x, ctypes.c_float(2))
        graph = ggml.graph(context, ggml.relu(context, scaled))
        return graph, scaled, ggml.backend_alloc_ctx_tensors(context, backend)

    (graph, scaled, buffer), (elsewhere, *_), (longer, *_) = build(), build(), build(9)
    for each in elsewhere, longer, graph, graph:
        assert ggml.compute(backend, each) == 0
    assert keys()[0] == keys()[2] == keys()[3] != keys()[1]

    # Each of these leaves every address as it was.
    for edit in (
        lambda: setattr(ctypes.c_float.from_address(scaled + 84), "value", 3),  # its first parameter
        lambda: ggml.set_output(scaled),
        lambda: ggml.backend_buffer_set_usage(buffer, WEIGHTS_USAGE),
    ):
        edit()
        assert ggml.compute(backend, graph) == 0
        assert keys().count(keys()[-1]) == 1


def test_a_key_follows_what_a_graph_computes_and_not_where_it_lies(run_as_program):
    run_as_program(moves_and_edits_a_graph)


def splits_a_graph():
    ggml = Ggml()
    backend = ggml.convolt()
    cpu = ggml.backend_init_by_type(CPU_DEVICE, None)
    context = ggml.context()
    x = ggml.new_tensor_1d(context, F32, 8)
    ggml.set_input(x)
    early = ggml.neg(context, x)
    declined = ggml.relu(context, ggml.sqr(context, ggml.abs(context, early)))
    y = ggml.add(context, declined, early)
    graph = ggml.graph(context, y)
    scheduler = ggml.backend_sched_new((ctypes.c_void_p * 2)(backend, cpu), None, 2, 128, 0, 1)
    for tensor in early, y:
        ggml.backend_sched_set_tensor_backend(scheduler, tensor, backend)
    assert ggml.backend_sched_alloc_graph(scheduler, graph, result=ctypes.c_bool)
    values = np.arange(8, dtype=np.float32)
    ggml.set(x, values)
    assert ggml.backend_sched_graph_compute(scheduler, graph, result=ctypes.c_int) == 0
    np.testing.assert_array_equal(ggml.get(y), values**2 - values)
    assert visible_ops() == [["NEG", "SQR"], ["ADD"]]
    asked = [event["op"] for event in events("supports")]
    assert asked.count("RELU") == 1


def test_what_a_later_split_reads_is_visible(run_as_program):
    run_as_program(splits_a_graph, CONVOLT_GGML_FALLBACK="off")


def casts_views_and_skips():
    ggml = Ggml()
    backend, context = ggml.convolt(), ggml.context()
    x = ggml.new_tensor_1d(context, F32, 8)
    cast = ggml.cast(context, ggml.view_1d(context, x, 4, 16), 1)
    graph = ggml.graph(context, cast)
    branches = (ctypes.c_void_p * 2)(ggml.neg(context, x), ggml.abs(context, x))
    ggml.build_forward_select(graph, branches, 2, 1)
    ggml.backend_alloc_ctx_tensors(context, backend)
    assert ggml.backend_supports_op(backend, ggml.relu(context, x), result=ctypes.c_bool)
    assert ggml.compute(backend, graph) == ggml.compute(backend, ggml.graph(context)) == 0
    (event,) = events("compute")
    _, view, copy, _ = event["tensors"]
    assert (view["owner"], view["owner_offset"], copy["sources"], copy["type"]) == (0, 16, [1, 2], "f16")
    assert visible_ops() == [["CPY", "ABS"]]
    assert events("supports") == []


def test_casts_views_and_branches_not_taken(run_as_program):
    run_as_program(casts_views_and_skips)


def has_more_leaves_than_nodes():
    ggml = Ggml()
    backend, context = ggml.convolt(), ggml.context(4000)
    leaves = [ggml.new_tensor_1d(context, F32, 1) for _ in range(1000)]
    sums = [ggml.add(context, a, b) for a, b in zip(leaves[::2], leaves[1::2], strict=True)]
    graph = ggml.graph(context, *sums, size=2000)
    ggml.backend_alloc_ctx_tensors(context, backend)
    for index, leaf in enumerate(leaves):
        ggml.set(leaf, np.float32([index]))
    assert ggml.compute(backend, graph) == 0
    assert [ggml.get(each).item() for each in sums] == list(range(1, 2000, 4))
    assert len(events("compute")[0]["tensors"]) == 1500


def test_a_description_grows_with_its_graph(run_as_program):
    run_as_program(has_more_leaves_than_nodes)


def claims_a_later_version():
    ggml = Ggml()
    ctypes.c_int.from_address(ggml.backend_reg_by_name(b"CPU")).value = 4
    assert not ggml.convolt()
    assert "CPU" in ggml.device_names()


def exports_no_ggml():
    assert not ctypes.CDLL(os.environ["GGML_BACKEND_PATH"]).ggml_backend_init()


@pytest.mark.parametrize(
    ("program", "words"), [(claims_a_later_version, "backend API 4"), (exports_no_ggml, "linked statically")]
)
def test_an_unknown_ggml_is_refused(run_as_program, program, words):
    (line,) = run_as_program(program)
    assert words in line


def is_llama_cpp():
    ctypes.CDLL(os.environ["GGML_FOLDER"] + "/libllama.so", ctypes.RTLD_GLOBAL)
    ggml = Ggml()
    Layer(ggml, ggml.convolt()).check()
    gpu, integrated_gpu = 1, 2
    assert not ggml.backend_dev_by_type(gpu)
    assert not ggml.backend_dev_by_type(integrated_gpu)


def test_llama_cpp_finds_the_plugin_only_by_name(run_as_program):
    run_as_program(is_llama_cpp)


def lists_a_gpu_of_its_own():
    ggml = Ggml()
    assert ggml.device_names()[0] == "Vulkan0"
    ggml.backend_load_all()
    assert [name for name in ggml.device_names() if name not in ("CPU", "BLAS")] == ["convolt", "Vulkan0"]
    assert ggml.backend_name(ggml.backend_init_best(), result=ctypes.c_char_p) == b"convolt"


def test_the_plugin_goes_before_the_programs_own_gpu(run_as_program, gpu):
    run_as_program(lists_a_gpu_of_its_own, GGML_DISABLE_VULKAN=None, GGML_VK_VISIBLE_DEVICES="0")
