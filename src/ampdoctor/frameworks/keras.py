"""Keras 3, on any backend."""

from ampdoctor.frameworks.words import Words

_POLICIES = {"fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


class Keras(Words):
    loader = "data source"
    compiler = "The backend"
    compile_dynamically = ""
    synchronize = "Read the step's result with keras.ops.convert_to_numpy() before each reading of the clock."
    upgrade = "upgrade Keras and its backend"
    keep_in_fp32 = 'Give that layer dtype="float32", or normalise its inputs.'
    add_scaler = "Wrap the optimizer in keras.optimizers.LossScaleOptimizer, and scale the loss with its scale_loss()."

    def switch_to(self, precision: str) -> str:
        return f'keras.config.set_dtype_policy("{_POLICIES.get(precision, "float32")}")'

    def under_mixed_precision(self, precision: str) -> str:
        return f"A layer takes its policy when it is made. Call {self.switch_to(precision)} before you build the model."

    def partly_in_fp32(self, precision: str) -> str:
        return (
            'The policy is in force, but not in these layers. Take out their dtype="float32" if they have it, and make '
            "them after the policy is set. On a CPU, Keras itself may compute in fp32."
        )

    def fp32_weights(self, dtype: str) -> str:
        return f"Keep the weights in fp32: {self.switch_to(dtype)}."

    def keep_parts_in_fp32(self, parts: list[str]) -> str:
        return f'Give {" and ".join(parts)} dtype="float32".'

    def launch_less(self) -> str:
        return "Launch less: compile(..., jit_compile=True, steps_per_execution=32), or a larger batch."

    def add_workers(self, workers: int, on_gpu: bool) -> str:
        return (
            f"Load batches ahead: give the data as a keras.utils.PyDataset with workers={workers}, or as a "
            "tf.data.Dataset that ends in .prefetch()."
        )
