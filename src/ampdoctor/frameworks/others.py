"""Frameworks that are diagnosed and not tuned, and profiles that could be either JAX's or TensorFlow's."""

from ampdoctor.frameworks.words import Words
from ampdoctor.record.profile import Cause


class Xla(Words):
    profile_lacks = "shapes or source lines"

    def launch_less(self) -> str:
        return "Compile the whole step with XLA, or use a larger batch."


class Tensorflow(Xla):
    loader = "tf.data pipeline"
    compiler = "tf.function"
    compile_dynamically = "Give it an input_signature"

    def add_workers(self, workers: int, on_gpu: bool) -> str:
        return "Use num_parallel_calls=tf.data.AUTOTUNE in map(), and end the pipeline with .prefetch()."


class Mxnet(Words):
    has_kernels = has_bounded_queue = False
    profile_lacks = "kernels, shapes, dtypes or steps"
    loader = "DataLoader"
    synchronize = "Call mx.nd.waitall() before each reading of the clock."
    wait_each_step = "Wait once in each step: call mx.nd.waitall(), or read the loss with .asscalar()."
    to_gpu = "Pass ctx=mx.gpu() to initialize(), and move the inputs with .as_in_context(mx.gpu())."
    upgrade = "upgrade MXNet"

    def switch_to(self, precision: str) -> str:
        if precision == "fp32":
            return "leave out cast() and amp.init()"
        return f'amp.init("{"float16" if precision == "fp16" else "bfloat16"}")'

    def launch_less(self) -> str:
        return "Launch less: net.hybridize(static_alloc=True, static_shape=True), or a larger batch."

    def add_workers(self, workers: int, on_gpu: bool) -> str:
        return f"Use gluon.data.DataLoader(..., num_workers={workers})."

    def sync(self, cause: Cause | None) -> tuple[str | None, str]:
        what = "waitall() or wait_to_read()" if cause is Cause.EXPLICIT_SYNC else "asscalar() or asnumpy()"
        return what, "Wait for the previous step's loss instead, so that the engine always has one step queued."
