"""JAX, with Flax, Optax or Equinox."""

from ampdoctor.frameworks.options import choosing
from ampdoctor.frameworks.words import Words
from ampdoctor.record.profile import Cause

_DTYPES = {"fp16": "jnp.float16", "bf16": "jnp.bfloat16"}


class Jax(Words):
    compiler = "JAX"
    compile_dynamically = ""
    prepare_ahead = "Prepare batches ahead in another thread or process, or make them inside the jitted step."
    synchronize = "Call jax.block_until_ready() on the step's result before each reading of the clock."
    to_gpu = "Check JAX_PLATFORMS and jax.default_device, which keep the work on the CPU."
    built_without_gpu = cannot_reach_gpu = (
        'This JAX cannot reach the GPU. Install its CUDA plugin, such as "jax[cuda12]".'
    )
    upgrade = "upgrade JAX"
    keep_in_fp32 = "Keep that part in fp32 with .astype(jnp.float32), or normalise its inputs."
    cast_from_fp64 = "Leave jax_enable_x64 off, or cast the data and the weights to jnp.float32."
    use_tf32 = 'jax.config.update("jax_default_matmul_precision", "tensorfloat32")'
    fused_attention = "Replace the two products and the softmax with jax.nn.dot_product_attention."

    def switch_to(self, precision: str) -> str:
        origin = self.origin("precision")
        if chosen := origin and choosing(origin, precision):
            return chosen
        dtype = _DTYPES.get(precision, "jnp.float32")
        if self.script and self.script.half:
            return f"{dtype} in place of {_DTYPES[self.script.half]}"
        return f"dtype={dtype} for the layers, or .astype({dtype}) on the operands of each product"

    def under_mixed_precision(self, precision: str) -> str:
        return (
            f"JAX computes in fp32 as soon as one operand is fp32. Cast the other to {_DTYPES[precision]} there, or "
            f"give that layer dtype={_DTYPES[precision]}."
        )

    def fp32_weights(self, dtype: str) -> str:
        return f"Keep the weights and the optimizer's state in fp32, and cast them to {_DTYPES[dtype]} inside the loss."

    def launch_less(self) -> str:
        return (
            "Put the whole step into one jitted function, run several steps in a jax.lax.scan, or use a larger batch."
        )

    def sync(self, cause: Cause | None) -> tuple[str | None, str]:
        if cause is Cause.EXPLICIT_SYNC:
            return "block_until_ready()", "Remove that call once you have finished timing."
        return "float(), .item() or print() of an array", "Keep the array, and read it only every 100 steps or so."
