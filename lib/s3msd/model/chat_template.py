"""Tokenize a post and a response as a dialogue, with the loss mask."""

from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby

from s3msd.config.settings import AnswerMode, PromptConfig
from s3msd.model.image_features import IMAGE_PLACEHOLDER, ImageFeatures
from s3msd.model.vlm import VLM
from s3msd.records import Response

ANSWERS = ("No", "Yes")


class TokenRole(IntEnum):
    """The loss mask: `PROMPT` tokens are not trained on."""

    PROMPT = 0
    EXPLANATION = 1
    ANSWER = 2


TokenSpan = tuple[list[int], TokenRole]


@dataclass(frozen=True)
class TokenizedDialogue:
    image_features: ImageFeatures
    tokens: list[int]
    loss_mask: list[TokenRole]
    """By position, not by token id, since padding may share the end token's id."""

    @property
    def target_positions(self) -> list[int]:
        """The positions of the explanation's tokens, followed by those of the answer's."""
        positions = [position for position, role in enumerate(self.loss_mask) if role]
        return sorted(positions, key=self.loss_mask.__getitem__)


class ChatEncoder:
    """The paper's dialogue is each turn with its reply, then the cue and the answer."""

    def __init__(self, vlm: VLM, prompt: PromptConfig) -> None:
        self.tokenizer = vlm.tokenizer
        self.chat_format = vlm.chat_format
        self.prompt = prompt
        self.non_special_added_tokens = {
            token: added.content
            for token, added in self.tokenizer.added_tokens_decoder.items()
            if not added.special and added.content.startswith("<")
        }
        """Tokens such as `<think>`, which `split_special_tokens` does not split."""
        self.end_token = self._encode_special_tokens(self.chat_format.end)[-1]
        self.answer_tokens = [self._encode_reply(answer)[0] for answer in ANSWERS]

    def encode_dialogue(
        self,
        image_features: ImageFeatures,
        caption: str,
        response: Response,
        incorrect_response: Response | None = None,
    ) -> TokenizedDialogue:
        """Return a dialogue that ends in `response` (Eq. 3), after any incorrect one (Eq. 5)."""
        spans = [(self.encode_prompt(image_features, caption), TokenRole.PROMPT)]
        if incorrect_response is not None:
            incorrect_spans = self._encode_response(caption, incorrect_response)
            spans += [(tokens, TokenRole.PROMPT) for tokens, _ in incorrect_spans]
            correction = self.encode_question(0, caption, preface=f"{self.prompt.correction} ")
            spans.append(([self.end_token, *correction], TokenRole.PROMPT))
        spans += self._encode_response(caption, response)
        return TokenizedDialogue(
            image_features,
            tokens=[token for tokens, _ in spans for token in tokens],
            loss_mask=[role for tokens, role in spans for _ in tokens],
        )

    def encode_prompt(self, image_features: ImageFeatures, caption: str) -> list[int]:
        """Return the tokens before the first generated token."""
        chat = self.chat_format
        question, assistant_prefix = self._format_turn(0, caption)
        if image_features.description is not None:
            text = f"{chat.gap}{image_features.description} {question}"
            tokens = self._encode_special_tokens(chat.bos)
            tokens += self._encode_user_turn(chat.without_image, text, chat.space)
        else:
            tokens = self._encode_image_prefix(image_features)
            tokens += [IMAGE_PLACEHOLDER] * len(image_features.embeddings)
            tokens += self._encode_user_turn(chat.after_image, question)
        return tokens + assistant_prefix

    def encode_question(self, turn_index: int, caption: str, preface: str = "") -> list[int]:
        """Return the tokens between a reply's end token and the next generated token."""
        question, assistant_prefix = self._format_turn(turn_index, caption)
        return self._encode_later_turn(preface + question) + assistant_prefix

    def encode_cue(self) -> list[int]:
        return self._encode_later_turn(self.prompt.cue)

    def encode_follow_up(self, answer: int, caption: str) -> list[int]:
        """Return the tokens between an answer and the first token of its explanation."""
        turn = (self.prompt.follow_ups or [])[answer]
        question = self._encode_later_turn(turn.ask.replace("{caption}", caption))
        return [self.end_token, *question, *self.encode_assistant_prefix(turn.start)]

    def encode_assistant_prefix(self, prefix: str) -> list[int]:
        return self._encode_reply(prefix.strip()) if prefix.strip() else []

    def encode_history(
        self, image_features: ImageFeatures, caption: str, response: Response
    ) -> list[int]:
        """Return the tokens before the next generated token, given the replies in `response`."""
        tokens = self.encode_prompt(image_features, caption)
        tokens += [token for span, _ in self._encode_replies(caption, response) for token in span]
        reply_count = len(response.replies)
        if reply_count >= max(len(self.prompt.turns), 1):
            tokens += self.encode_cue()
        elif reply_count:
            tokens += self.encode_question(reply_count, caption)
        return tokens

    def encode_text(self, text: str) -> list[int]:
        """Tokenize user text. A special token in it, such as `<image>`, stays plain text."""
        options = {"add_special_tokens": False, "split_special_tokens": True}
        tokens = []
        for token in self.tokenizer.encode(text, **options):
            if token_text := self.non_special_added_tokens.get(token):
                tokens += self.encode_text(token_text[0]) + self.encode_text(token_text[1:])
            else:
                tokens.append(token)
        return tokens

    def process_token(self, token: int, text: str) -> tuple[list[int], bool]:
        """Return the tokens that a generated `token` adds to a reply, and whether it ends it."""
        if token == self.end_token or ("\n" in text and self.chat_format.is_legacy):
            return [], True
        if "\n" in text and (self.prompt.one_sentence or self.chat_format.end == "\n"):
            return self.encode_text(text.partition("\n")[0]), True  # Qwen's ".\n" is one token.
        return [token], self.prompt.one_sentence and text.rstrip("\"'").endswith(".")

    def render_transcript(self, dialogue: TokenizedDialogue) -> str:
        """Return `dialogue` as text, with the tokens that are trained on in ⟦brackets⟧."""
        transcript = ""
        pairs = zip(dialogue.tokens, dialogue.loss_mask, strict=True)
        spans = groupby(pairs, lambda pair: (pair[0] == IMAGE_PLACEHOLDER, pair[1]))
        for (is_image, role), span in spans:
            text = "[image]" if is_image else self.tokenizer.decode([token for token, _ in span])
            transcript += text if role is TokenRole.PROMPT else f"⟦{text}⟧"
        return transcript

    def compute_max_length(self, image_features: ImageFeatures, caption: str) -> int:
        """Return an upper bound on the number of tokens in a post's dialogue."""
        turns = self.prompt.turns
        replies = tuple(
            turn.format_reply(max(turn.choices, key=len)) if turn.choices else turn.start
            for turn in turns
        )
        history = self.encode_history(image_features, caption, Response("", 0, 0, replies, 0, 0))
        generated_length = sum(turn.max_tokens for turn in turns) + 1
        follow_up_lengths = [
            len(self.encode_follow_up(answer, caption)) + turn.max_tokens
            for answer, turn in enumerate(self.prompt.follow_ups or [])
        ]
        return len(history) + generated_length + max(follow_up_lengths, default=0)

    def _encode_response(self, caption: str, response: Response) -> list[TokenSpan]:
        """Encode Eq. 1's y, the explanation and the answer."""
        answer = ([self.answer_tokens[response.answer]], TokenRole.ANSWER)
        match self.prompt.answer_mode:
            case AnswerMode.CUE:
                cue = (self.encode_cue(), TokenRole.PROMPT)
                return [*self._encode_replies(caption, response), cue, answer]
            case AnswerMode.CHOICES:  # The choices are the answer, so the last has no end token.
                return self._encode_replies(caption, response)[:-1]
            case AnswerMode.ANSWER_FIRST:
                if response.explanation.startswith(ANSWERS[1 - response.answer]):
                    return [answer]  # The reply argues for the opposite answer.
                return [answer, *self._encode_reply_spans(response, 0, ANSWERS[response.answer])]
            case AnswerMode.DIRECT if self.prompt.follow_ups and response.replies:
                follow_up = (self.encode_follow_up(response.answer, caption), TokenRole.PROMPT)
                prefix = self.prompt.follow_ups[response.answer].start
                return [answer, follow_up, *self._encode_reply_spans(response, 0, prefix)]
        return [answer]

    def _encode_replies(self, caption: str, response: Response) -> list[TokenSpan]:
        spans: list[TokenSpan] = []
        for turn_index, turn in enumerate(self.prompt.turns[: len(response.replies)]):
            if turn_index:
                spans.append((self.encode_question(turn_index, caption), TokenRole.PROMPT))
            role = TokenRole.ANSWER if turn.choices else TokenRole.EXPLANATION
            spans += self._encode_reply_spans(response, turn_index, turn.start, role)
        return spans

    def _encode_reply_spans(
        self,
        response: Response,
        turn_index: int,
        prefix: str,
        role: TokenRole = TokenRole.EXPLANATION,
    ) -> list[TokenSpan]:
        """Encode a completion and its end token, which is masked if the reply was truncated."""
        tokens = self._encode_completion(response.replies[turn_index], prefix.strip())
        is_finished = role is TokenRole.EXPLANATION and turn_index not in response.cut
        return [(tokens, role), ([self.end_token], role if is_finished else TokenRole.PROMPT)]

    def _encode_completion(self, reply: str, prefix: str) -> list[int]:
        """Return the tokens of `reply` that follow those of its assistant `prefix`."""
        tokens = self._encode_reply(reply)
        prefix_tokens = self.encode_assistant_prefix(prefix)
        is_aligned = tokens[: len(prefix_tokens)] == prefix_tokens
        if is_aligned or self.chat_format.is_legacy or not reply.startswith(prefix):
            return tokens[len(prefix_tokens) :]
        # The completion extends the prefix's last token, as in "a" + "n apple". After a newline,
        # no tokenizer adds a space to it.
        return self.encode_text(f"\n{reply.removeprefix(prefix)}")[len(self.encode_text("\n")) :]

    def _format_turn(self, turn_index: int, caption: str) -> tuple[str, list[int]]:
        """Return a turn's question and the tokens of its assistant prefix."""
        if self.prompt.answer_mode is AnswerMode.DIRECT:
            return f"{self.prompt.direct} {self.prompt.cue}".replace("{caption}", caption), []
        turn = self.prompt.turns[turn_index]
        return turn.ask.replace("{caption}", caption), self.encode_assistant_prefix(turn.start)

    def _encode_image_prefix(self, image_features: ImageFeatures) -> list[int]:
        """Return the tokens before the post's image, which include any demonstration."""
        chat = self.chat_format
        if image_features.demonstration:
            features, post = image_features.demonstration
            tokens = self.encode_prompt(features, post.text)
            tokens += [self.answer_tokens[post.label or 0], self.end_token]
            return tokens + self._encode_special_tokens(chat.before_later_image)
        if chat.is_legacy:
            return self._encode_special_tokens(chat.bos + chat.before_image)
        return self._encode_special_tokens(chat.bos) + self._encode_special_tokens(
            chat.before_image
        )

    def _encode_later_turn(self, question: str) -> list[int]:
        chat = self.chat_format
        return self._encode_user_turn(chat.user_header, chat.gap + question, chat.space)

    def _encode_user_turn(self, header: str, question: str, space: str = "") -> list[int]:
        """Tokenize a question with its headers: tokenized separately, they could gain spaces."""
        chat = self.chat_format
        question_tokens = self.encode_text(question)
        has_special_token = question_tokens != self._encode_special_tokens(question)
        if chat.is_legacy or has_special_token:
            assistant_header = self._encode_special_tokens(chat.assistant_header)
            return self._encode_special_tokens(header) + question_tokens + assistant_header
        text = header + space + question + chat.space + chat.assistant_header
        # Some tokenizers add a space before the first word, unless a special token precedes it.
        end_length = len(self._encode_special_tokens(chat.end))
        return self._encode_special_tokens(chat.end + text)[end_length:]

    def _encode_reply(self, text: str) -> list[int]:
        return self.encode_text(self.chat_format.gap + text)

    def _encode_special_tokens(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))
