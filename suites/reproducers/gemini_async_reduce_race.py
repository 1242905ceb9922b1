"""With enable_async_reduce, Gemini frees a chunk of gradients while NCCL reads it."""

from verdict import conclude

from gemini_on_cpu import boost
from racing import features, races_in, small_network


def program() -> None:
    model, optimizer = boost(small_network(), enable_async_reduce=True)
    optimizer.backward(model(features()).float().sum())


if __name__ == "__main__":
    conclude(races_in("free_storage", program))
