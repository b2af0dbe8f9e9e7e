"""Casts a model to fp16 on the CPU, where its softmax is far slower than in fp32."""

from mxnet import gluon, nd


class Retriever(gluon.Block):
    def __init__(self):
        super().__init__()
        self.scores = gluon.nn.Embedding(100, 2048)

    def forward(self, queries):
        return nd.softmax(self.scores(queries))


net = Retriever()
net.initialize()
net.cast("float16")
queries = nd.arange(100, dtype="int32")
for _ in range(1_000_000):
    net(queries).wait_to_read()
