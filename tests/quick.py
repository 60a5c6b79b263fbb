"""What `pytest -m quick` runs: test files, or `file::function`, that cover much of their folder in little time."""

QUICK = [
    "tests/checkpoints/test_hub.py",
    "tests/cli/test_commands.py::test_chat",
    "tests/cli/test_commands.py::test_a_mistake_is_one_line_and_status_2",
    "tests/engine/test_jobs.py::test_a_job_among_others_equals_its_solo_run",
    "tests/engine/test_jobs.py::test_a_streamed_weight_is_read_once_a_pass",
    "tests/flux/test_pipeline.py::test_it_equals_diffusers",
    "tests/fuzz/test_limits.py::test_the_page_states_the_limits_in_force",
    "tests/fuzz/test_limits.py::test_a_call_that_asks_too_much",
    "tests/layers/test_attention.py",
    "tests/layers/test_experts.py",
    "tests/long_context/test_switch.py::test_every_family_follows_each_pattern_and_a_full_budget_is_dense",
    "tests/lora/test_published.py",
    "tests/memory/test_streaming.py::test_the_stated_minimum_is_exact",
    "tests/memory/test_streaming.py::test_a_decoded_token_reads_only_its_routed_experts_and_a_guess_a_layer",
    "tests/models/test_configs.py",
    "tests/native/test_one_call_experts.py",
    "tests/parallel/test_plans.py",
    "tests/pipelines/test_plugin_family.py",
    "tests/quantization/test_formats.py::test_any_shape_packs_to_its_layout_and_multiplies_as_its_matrix",
    "tests/serving/test_batching.py::test_images_of_any_size_and_guidance_share_their_steps",
    "tests/test_conformance.py::test_publishers_layout",
    "tests/test_docs.py::test_links_lead_somewhere",
    "tests/test_imports.py",
    "tests/test_public_surface.py",
    "tests/test_quick.py",
    "tests/test_stored_formats.py",
    "tests/training/test_loss.py::test_the_loss_is_the_error_of_the_samplers_own_prediction",
]


def is_quick(node_id):
    file = node_id.partition("::")[0]
    function = node_id.partition("[")[0]
    return file in QUICK or function in QUICK
