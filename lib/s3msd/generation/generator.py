"""Generate one batch of responses. The paper's order is `_generate_with_cue`."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from s3msd.config.settings import AnswerMode, BootstrapConfig, FollowUp, Turn
from s3msd.generation.choices import score_choices
from s3msd.model.chat_template import ANSWERS, ChatEncoder
from s3msd.model.image_features import ImageFeatures, get_post_features
from s3msd.model.kv_cache import DecodeState
from s3msd.model.reference_path import ReferenceDecodeState
from s3msd.model.vlm import VLM
from s3msd.records import Post, Response
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import derive_seed

AnyDecodeState = DecodeState | ReferenceDecodeState


@dataclass
class GenerationRequest:
    image_features: ImageFeatures
    caption: str
    response: Response
    """Updated after each turn."""
    rng: random.Random
    """One per response, so that the samples do not depend on the batch."""


class ResponseGenerator:
    def __init__(
        self, vlm: VLM, chat_encoder: ChatEncoder, sampling: BootstrapConfig | None, seed: int
    ) -> None:
        self.vlm = vlm
        self.chat_encoder = chat_encoder
        self.prompt = chat_encoder.prompt
        self.sampling = sampling
        self.seed = seed
        # A reply has no special token except its end token, and starts with a visible token.
        self.suppressed = vlm.vocabulary.is_special.clone()
        self.suppressed[chat_encoder.end_token] = False
        self.suppressed_at_start = vlm.vocabulary.is_special | vlm.vocabulary.is_blank
        self.suppressed_at_start[chat_encoder.end_token] = True

    @torch.inference_mode()
    def generate_batch(self, batch: list[tuple[Post, Response]]) -> list[Response]:
        """Complete each post's response, starting from the replies that it already has."""
        requests = [self.create_request(post, response) for post, response in batch]
        generate = {
            AnswerMode.CUE: self._generate_with_cue,
            AnswerMode.CHOICES: self._generate_with_choices,
            AnswerMode.ANSWER_FIRST: self._generate_answer_first,
            AnswerMode.DIRECT: self._generate_direct_answers,
        }[self.prompt.answer_mode]
        generate(requests)
        if not all(math.isfinite(request.response.log_odds) for request in requests):
            raise InputError(
                f"The model's output is not finite in {self.vlm.precision}. Set model.precision "
                "to bfloat16 or float32, or for a trained model lower train.learning_rate."
            )
        return [request.response for request in requests]

    def create_request(self, post: Post, response: Response) -> GenerationRequest:
        sample_key = response.iteration, response.id, response.sample
        rng = random.Random(derive_seed("explanation", self.seed, *sample_key))
        image_features = get_post_features(post, self.vlm.features)
        return GenerationRequest(image_features, post.text, response, rng)

    def create_decode_state(self, requests: list[GenerationRequest]) -> AnyDecodeState:
        prompts = [
            self.chat_encoder.encode_history(
                request.image_features, request.caption, request.response
            )
            for request in requests
        ]
        state_class = DecodeState if self.vlm.is_fast else ReferenceDecodeState
        return state_class(self.vlm, [request.image_features for request in requests], prompts)

    def generate_replies(
        self,
        state: AnyDecodeState,
        requests: list[GenerationRequest],
        turns: Sequence[Turn | FollowUp],
        sampling: BootstrapConfig | None,
    ) -> None:
        """Append to each request's response a reply to its entry of `turns`."""
        replies = [self.chat_encoder.encode_assistant_prefix(turn.start) for turn in turns]
        step_count = 0

        def sample_step(rows: list[int], logits: torch.Tensor) -> tuple[list[list[int]], list[int]]:
            nonlocal step_count
            suppressed = self.suppressed if step_count else self.suppressed_at_start
            logits.masked_fill_(suppressed, -torch.inf)
            tokens = _sample_next_tokens(logits, [requests[row] for row in rows], sampling)
            step_count += 1
            chunks: list[list[int]] = [[] for _ in requests]
            active_rows = []
            for row, token in zip(rows, tokens, strict=True):
                text = self.vlm.vocabulary.texts[token]
                chunks[row], is_finished = self.chat_encoder.process_token(token, text)
                replies[row] += chunks[row]
                if is_finished or step_count == turns[row].max_tokens:
                    reply = self.vlm.tokenizer.decode(replies[row]).strip()
                    request = requests[row]
                    request.response = request.response.append_reply(reply, not is_finished)
                else:
                    active_rows.append(row)
            return chunks, active_rows

        state.generate_tokens(sample_step, max(turn.max_tokens for turn in turns))

    def _generate_with_cue(self, requests: list[GenerationRequest]) -> None:
        """Eq. 1: a reply to each turn, then the greedy answer, which `bootstrap` resamples."""
        state = self.create_decode_state(requests)
        if self._get_remaining_turns(requests):
            self._generate_explanations(state, requests)
            cue = [self.chat_encoder.end_token, *self.chat_encoder.encode_cue()]
            state.append_tokens([cue] * len(requests))
        self._select_answers(state, requests, sampling=None)

    def _generate_explanations(
        self, state: AnyDecodeState, requests: list[GenerationRequest]
    ) -> None:
        encoder = self.chat_encoder
        turn_indices = self._get_remaining_turns(requests)
        for index in turn_indices:
            if index > turn_indices.start:
                questions = [
                    encoder.encode_question(index, request.caption) for request in requests
                ]
                state.append_tokens([[encoder.end_token, *question] for question in questions])
            turn = self.prompt.turns[index]
            sampling = None if turn.fixed else self.sampling
            self.generate_replies(state, requests, [turn] * len(requests), sampling)

    def _select_answers(
        self,
        state: AnyDecodeState,
        requests: list[GenerationRequest],
        sampling: BootstrapConfig | None,
    ) -> None:
        logits = state.compute_token_logits(self.chat_encoder.answer_tokens)
        all_log_odds = (logits[:, 1] - logits[:, 0]).tolist()
        answers = _sample_next_tokens(logits, requests, sampling)
        for request, log_odds, answer in zip(requests, all_log_odds, answers, strict=True):
            request.response = replace(request.response, log_odds=log_odds, answer=answer)

    def _get_remaining_turns(self, requests: list[GenerationRequest]) -> range:
        return range(len(requests[0].response.replies), len(self.prompt.generated_turns))

    def _generate_with_choices(self, requests: list[GenerationRequest]) -> None:
        if self._get_remaining_turns(requests):
            self._generate_explanations(self.create_decode_state(requests), requests)
        inputs = [(request.image_features, request.caption) for request in requests]
        responses = [request.response for request in requests]
        responses = score_choices(self.vlm, self.chat_encoder, inputs, responses)
        for request, response in zip(requests, responses, strict=True):
            request.response = response

    def _generate_answer_first(self, requests: list[GenerationRequest]) -> None:
        state = self.create_decode_state(requests)
        self._select_answers(state, requests, self.sampling)
        answers = [request.response.answer for request in requests]
        state.append_tokens([[self.chat_encoder.answer_tokens[answer]] for answer in answers])
        [turn] = self.prompt.turns
        turns = [turn.model_copy(update={"start": ANSWERS[answer]}) for answer in answers]
        self.generate_replies(state, requests, turns, self.sampling)

    def _generate_direct_answers(self, requests: list[GenerationRequest]) -> None:
        state = self.create_decode_state(requests)
        self._select_answers(state, requests, sampling=None)
        if not self.prompt.follow_ups:
            return
        chunks = []
        for request in requests:
            answer = request.response.answer
            question = self.chat_encoder.encode_follow_up(answer, request.caption)
            chunks.append([self.chat_encoder.answer_tokens[answer], *question])
        state.append_tokens(chunks)
        turns = [self.prompt.follow_ups[request.response.answer] for request in requests]
        self.generate_replies(state, requests, turns, sampling=None)
        for request, turn in zip(requests, turns, strict=True):
            if turn.then:
                request.response = request.response.append_reply(turn.then)


def _sample_next_tokens(
    logits: torch.Tensor, requests: list[GenerationRequest], sampling: BootstrapConfig | None
) -> list[int]:
    """Return one token per request, by top-k sampling, or greedily if `sampling` is None."""
    if sampling is None:
        return logits.argmax(dim=1).tolist()
    top_logits, tokens = logits.topk(min(sampling.top_k, logits.shape[1]), dim=1)
    cumulative = (top_logits / sampling.temperature).softmax(dim=1).cumsum(dim=1)
    uniform = torch.tensor([[request.rng.random()] for request in requests], device=logits.device)
    indices = (cumulative < uniform * cumulative[:, -1:]).sum(dim=1, keepdim=True)
    return tokens.gather(1, indices)[:, 0].tolist()
