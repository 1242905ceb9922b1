"""With tp_size, Gemini makes the output of a bare Llama as many times longer as there are ranks."""

from verdict import conclude

from colossalai_hybrid_training import SEQUENCE_LENGTH, batch_for, tiny_model
from colossalai_on_cpu import run
from gemini_tensor_parallel import boost_in_parallel


def bug_shows(rank: int, world_size: int) -> bool:
    llama = tiny_model("llama").model
    tokens = batch_for(llama, 1)["input_ids"]
    model, _ = boost_in_parallel(llama, min_chunk_size_m=1)
    length = model(input_ids=tokens.cuda())[0].shape[1]
    print(f"rank {rank}: expected an output of {SEQUENCE_LENGTH} tokens, actual {length}")
    return length != SEQUENCE_LENGTH


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
