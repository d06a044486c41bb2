"""The chat-template strings that surround a dialogue's questions and replies."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from s3msd.utils.errors import InputError


@dataclass(frozen=True)
class ChatFormat:
    """A dialogue is the concatenation of

    `bos before_image image after_image` question `assistant_header` reply `end user_header` ...
    """

    before_image: str
    image: str
    """The text that the processor expands to an image's tokens."""
    after_image: str
    assistant_header: str
    end: str
    """The end-of-turn token."""
    user_header: str
    without_image: str
    """The start of a dialogue that has no image."""
    before_later_image: str
    """Replaces `user_header` where a later question has an image."""
    gap: str = " "
    """Precedes a reply or a later question, unless the tokenizer adds a space itself."""
    space: str = ""
    """Surrounds a question, for a tokenizer that adds a space to the start of its input."""
    bos: str = ""
    is_legacy: bool = False
    """See `migrations.has_legacy_chat_format`."""


def parse_chat_template(processor: Any, model_name: str) -> ChatFormat:
    """Render the checkpoint's template with placeholder texts, and split it at those.

    Every reply follows the generation prompt with thinking disabled. Some templates omit its empty
    thinking block from earlier turns, but one forward pass must score each turn as it was sampled.
    """
    tokenizer = processor.tokenizer
    template = processor.chat_template or tokenizer.chat_template

    def render_chat(*texts: str, has_image: bool = True) -> str:
        messages: list[dict[str, Any]] = [
            {"role": ("user", "assistant")[index % 2], "content": [{"type": "text", "text": text}]}
            for index, text in enumerate(texts)
        ]
        messages[0]["content"][:0] = [{"type": "image"}] * has_image
        options = {"enable_thinking": False} if "enable_thinking" in template else {}
        text = processor.apply_chat_template(
            messages, template, add_generation_prompt=True, **options
        )
        return str(text)

    try:
        with_image, assistant_header = render_chat("QUESTION").split("QUESTION")
        without_image, _ = render_chat("QUESTION", has_image=False).split("QUESTION")
        before_reply, after_reply = render_chat("QUESTION", "REPLY", "QUESTION").split("REPLY")
        between_turns, _ = after_reply.split("QUESTION")
        tokens = tokenizer.tokenize(between_turns)
        end = next(token for token in tokens if token.strip() in tokenizer.get_added_vocab())
    except Exception as error:  # A template can raise any exception.
        raise InputError(
            f"model.name: {model_name} has no chat template that takes an image and ends a reply "
            f"with a special token ({error!r}). Use its instruction-tuned version."
        ) from None
    gap = " " if before_reply.endswith(" ") else ""
    user_header = between_turns.partition(end)[2]
    # Whitespace goes to the processor, since it can merge with that of the image's expansion.
    matches = takewhile(bool, map(str.__eq__, with_image, without_image))
    before_image = with_image[: sum(matches)].rstrip()
    bos = tokenizer.bos_token
    adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    return ChatFormat(
        before_image=before_image,
        image=with_image.removeprefix(before_image),
        after_image="",
        assistant_header=assistant_header.removesuffix(gap),
        end=end,
        user_header=user_header.removesuffix(gap),
        without_image=without_image.removesuffix(gap),
        before_later_image=user_header.rstrip(),
        gap=gap,
        bos=bos if adds_bos and not with_image.startswith(bos) else "",
    )
