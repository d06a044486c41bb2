"""Textual entities, and which detected objects they name."""

from functools import cache
from typing import Any

import nltk
from huggingface_hub import is_offline_mode
from nltk.corpus import wordnet

from s3msd.records import DetectedObject
from s3msd.utils.errors import InputError

NLTK_DATA = {
    "averaged_perceptron_tagger_eng": "taggers/averaged_perceptron_tagger_eng/",
    "wordnet": "corpora/wordnet/",
}
NOUN_PHRASE = "NP: {<JJ.*>*<NN.*>+}"
STOP_WORDS = {"i", "u", "rt"}
"""Tweet tokens that the tagger mislabels as nouns."""
MAX_SENSES = 3
"""WordNet senses to match per word, most frequent first. The third sense of "cab" is a car."""

_tokenizer = nltk.TweetTokenizer(preserve_case=False)
_stem = nltk.PorterStemmer().stem


def extract_entities(caption: str, method: str) -> set[str]:
    """Return E_t. `syntax` gives noun phrases and their nouns; `stems` gives every word's stem."""
    tokens = [token.lstrip("#") or token for token in _tokenizer.tokenize(caption)]
    if method == "stems":
        return {_stem(token) for token in tokens if token.isalpha()}
    if not tokens:
        return set()
    entities = set()
    tree = nltk.RegexpParser(NOUN_PHRASE).parse(_load_tagger().tag(tokens))
    for phrase in tree.subtrees(lambda node: node.label() == "NP"):
        words = [(word, tag) for word, tag in phrase if word.isalpha() and word not in STOP_WORDS]
        entities |= {word for word, tag in words if tag.startswith("NN")}
        entities.add(" ".join(word for word, _ in words))
    return entities - {""}


def find_mentioned_objects(
    objects: tuple[DetectedObject, ...], caption: str, method: str
) -> list[DetectedObject]:
    """Return E_t ∩ E_v: the detected objects that the caption mentions."""
    entities = extract_entities(caption, method)
    if method == "stems":
        return [obj for obj in objects if extract_entities(obj.label, method) & entities]
    return [obj for obj in objects if any(_is_label_match(name, obj.label) for name in entities)]


def require_nltk_data() -> None:
    """Download the tagger and WordNet if they are missing, unless `HF_HUB_OFFLINE` is set."""
    for package, resource in NLTK_DATA.items():
        if _is_installed(resource):
            continue
        if is_offline_mode() or not nltk.download(package, quiet=True):
            raise InputError(
                f"NLTK's {package} could not be downloaded; focus.entities `syntax` and METEOR "
                f"need it. Run `python -m nltk.downloader {package}` with network access, "
                "point NLTK_DATA at a copy, or set focus.entities to `stems`. NLTK rejects "
                "proxies: if you trust yours, set NLTK_ALLOW_PROXIED_URLOPEN=1."
            )


def _is_installed(resource: str) -> bool:
    zipped = f"{resource.rstrip('/')}.zip/{resource.split('/')[1]}/"
    for candidate in (resource, zipped):
        try:
            nltk.data.find(candidate)
            return True
        except LookupError:
            continue
    return False


@cache
def _load_tagger() -> Any:
    return nltk.tag.PerceptronTagger()


@cache
def _is_label_match(entity: str, label: str) -> bool:
    """Return whether `entity` is `label`, a synonym, or a hyponym ("puppy" for "dog")."""
    label = label.lower()
    if _stem(entity) == _stem(label):
        return True
    label_senses = set(wordnet.synsets(label.replace(" ", "_"), wordnet.NOUN)[:1])
    entity_senses = wordnet.synsets(entity.replace(" ", "_"), wordnet.NOUN)[:MAX_SENSES]
    for rank, sense in enumerate(entity_senses):
        hypernyms = {ancestor for path in sense.hypernym_paths() for ancestor in path}
        # Almost any word has some rare sense that is a person: "dog", "cat", "star".
        if label_senses & hypernyms and (rank == 0 or label != "person"):
            return True
    return False
