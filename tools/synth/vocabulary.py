"""A made-up tokenizer of any size, so that a synthetic model takes text with no download."""

from itertools import islice, product

import gguf

from woodstar.runtime.text.convert import CHARACTER_OF_BYTE

_LETTERS = "etaoinshrdlcumwfgypbvkjxqz"  # commonest in English first
_CONTROLS = ("<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>")
_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + message.role + '|>' + message.content + '<|endoftext|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Bytes, then runs of two, three and four letters, each of which may begin with a space."""
    single = [chr(byte).translate(CHARACTER_OF_BYTE) for byte in range(256)]
    starts = single[ord(" ")] + _LETTERS
    twos = sorted(product(starts, _LETTERS), key=lambda pair: sum(map(starts.index, pair)))
    pairs = ["".join(pair) for pair in twos]
    inner = [pair for pair in pairs if pair[0] in _LETTERS]
    diagonals = ((i, n - i) for n in range(2 * len(inner)) for i in range(n + 1))
    fours = ((pairs[i], inner[j]) for i, j in diagonals if max(i, j) < len(inner))
    joins = [*twos, *product(pairs, _LETTERS), *islice(fours, size)]
    joins = joins[: size - len(single) - len(_CONTROLS)]
    tokens = [*single, *map("".join, joins)]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("glm4")
    writer.add_token_list([*tokens, *_CONTROLS])
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * len(_CONTROLS)
    )
    writer.add_token_merges([" ".join(join) for join in joins])
    writer.add_eos_token_id(len(tokens))
    writer.add_add_bos_token(False)
    writer.add_chat_template(_TEMPLATE)
