import pytest

from ampdoctor.probe import wire
from ampdoctor.process.ended import Ended
from ampdoctor.process.failures import Blame, Circumstances, classify, mishap_of

CRASH, HANG, FULL = Ended(1, "ValueError: no"), Ended(None, hung=True), Ended(1, "CUDA out of memory. Tried")
MIXED = Ended(1, "RuntimeError: expected m1 and m2 to have the same dtype, but got: c10::Half != c10::BFloat16")


@pytest.mark.parametrize(
    ("ended", "given", "blame", "last_step"),
    [
        (Ended(0), {}, Blame.NOTHING, 100),
        (CRASH, {}, Blame.THIS_SETTING, None),
        (CRASH, {"was_warm": True}, Blame.THE_STEP, 100),
        (CRASH, {"was_warm": True, "was_first": False, "follows_another": True}, Blame.ANOTHER_SETTING, None),
        (CRASH, {"began_as_written": True}, Blame.THIS_SETTING, None),
        (MIXED, {"began_as_written": True}, Blame.ANOTHER_SETTING, None),
        (MIXED, {"began_as_written": True, "earlier_crashes": 1}, Blame.THIS_SETTING, None),
        (MIXED, {"was_warm": True, "was_first": False}, Blame.ANOTHER_SETTING, None),
        (FULL, {"was_warm": True}, Blame.THE_STEP, 80),
        (CRASH, {"was_warm": True, "earlier_crashes": 1}, Blame.THIS_SETTING, None),
        (CRASH, {"was_first": False}, Blame.ANOTHER_SETTING, None),
        (CRASH, {"was_first": False, "has_remedies": True}, Blame.THIS_SETTING, None),
        (HANG, {"was_first": False}, Blame.ANOTHER_SETTING, None),
        (HANG, {"was_first": False, "was_warm": True}, Blame.THIS_SETTING, None),
        (HANG, {"earlier_crashes": 1}, Blame.THIS_SETTING, None),
        (HANG, {"earlier_crashes": 1, "is_doubted_step": True}, Blame.THE_STEP, 100),
        (CRASH, {"earlier_crashes": 1, "is_doubted_step": True}, Blame.THE_STEP, 100),
        (HANG, {"was_warm": True, "was_timing": True}, Blame.THE_STEP, 100),
        (HANG, {"was_warm": True, "was_timing": True, "has_remedies": True}, Blame.THIS_SETTING, None),
        (HANG, {"was_first": False, "patience_s": 10}, Blame.ANOTHER_SETTING, None),
        (HANG, {"was_first": False, "patience_s": 10, "earlier_crashes": 1}, Blame.THIS_SETTING, None),
        (Ended(None, hung=True, was_busy=True), {"was_first": False, "patience_s": 10}, Blame.THIS_SETTING, None),
    ],
)
def test_who_is_to_blame(ended, given, blame, last_step):
    failure = classify(ended, Circumstances(100, **given))
    assert (failure.blame, failure.last_step) == (blame, last_step)


def test_the_detail_names_the_error_and_the_sandboxs_part():
    assert classify(CRASH, Circumstances(1, refusal="Pass --network.")).detail == "ValueError: no. Pass --network."
    assert classify(FULL, Circumstances(1)).detail == "out of memory"


@pytest.mark.parametrize(
    "error",
    [
        "MemoryError: std::bad_alloc",
        "RuntimeError: std::bad_alloc",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    ],
)
def test_memory_may_run_out_inside_a_library(error):
    assert classify(Ended(1, error), Circumstances(1)).detail == "out of memory"


@pytest.mark.parametrize(
    ("ended", "is_quiet"),
    [
        (CRASH, False),
        (Ended(0, statuses=[wire.Status(is_in_mid_step=True)]), True),
        (Ended(0), None),
        (MIXED, None),
        (FULL, None),
    ],
)
def test_which_ends_hint_at_values_that_are_not_finite(ended, is_quiet):
    mishap = mishap_of(ended, "fp16", 100)
    assert (mishap and mishap.is_quiet) is is_quiet
