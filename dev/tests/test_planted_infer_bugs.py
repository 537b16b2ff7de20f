# ruff: noqa: E501  (a bug to a line)
"""Mistakes planted in infer_esm2, one at a time, each with the test that has to notice."""

from support import ProgramTest, slow
from test_planted_bugs import planted

ANSWERS = "Cpu.test_rotary_positions"

# fmt: off
BUGS = {
    "cls_in_the_mean": ("infer_esm2.cu", "0, 1) : targets_from(p, 1,", "0, 1) : targets_from(p, 0,", ANSWERS),
    "nothing_is_masked": ("host/pipeline.h", "p->tokens[at - w.start] = TOKEN_MASK;", "", ANSWERS),
    "the_layer_below": ("infer_esm2.cu", "run->config.layers + 1 :", "run->config.layers :", ANSWERS),
    "windows_twice_as_sparse": ("host/windows.h", "stride = size / 2", "stride = size", ANSWERS),
    "a_residue_in_two_windows": ("host/windows.h", "w.start + size) / 2", "w.start + size - 1) / 2", "every_residue_once"),
    "the_last_batch_is_lost": ("host/pipeline.h", "i < 2; i++) pipeline_turn", "i < 1; i++) pipeline_turn", "each_record_in"),
    "ids_pile_up": ("host/pipeline.h", ", done.ids.length = 0", "", "Embedding.test_memory"),
    "only_the_last_change_counts": ("infer_esm2.cu", "score += (double)", "score = (double)", "two_changes_add_up"),
    "ties_are_broken": ("host/spearman.h", "(double)(first + end - n) / 2", "(double)(2 * i + 1 - n) / 2", "tied_ranks"),
    "a_plus_is_harmless": ("host/table_writer.h", "*cell != '+' && ", "", "become_a_formula"),
    "a_failure_leaves_its_draft": ("host/draft.h", " || atexit(discard_drafts) != 0", "", "costs_no_earlier_result"),
}
# fmt: on


class PlantedInferBugs(ProgramTest):
    pass


for name, bug in BUGS.items():
    setattr(PlantedInferBugs, f"test_{name}", slow(planted(*bug)))
