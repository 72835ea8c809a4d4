"""The same tests as on Vulkan, with the stand-in as their `device`."""

from ggml.test_translation_patterns import test_a_pattern_matches_ggml  # noqa: F401
from ggml.test_translation_recorded import test_a_small_graph_matches_ggml  # noqa: F401
