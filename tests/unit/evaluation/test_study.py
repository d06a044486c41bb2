"""The human study's annotation pages and vote count. All votes here are synthetic."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from s3msd.cli import main
from s3msd.evaluation.study import RATERS, count_votes, write_annotation_pages
from s3msd.utils.errors import InputError
from s3msd.utils.io import read_json
from support.factories import FREE_FORM
from support.project import Project

STUDY_DIRECTORY = Path("study")


@pytest.fixture
def annotation_pages(posts):
    posts[0] = replace(posts[0], text="</script><script>document.title='hit'</script>")
    pairs = [(post, f"first {index}", f"second {index}") for index, post in enumerate(posts)]
    write_annotation_pages(STUDY_DIRECTORY, ("method-one", "method-two"), pairs, "Is it sarcastic?")


def read_page_data(rater):
    text = (STUDY_DIRECTORY / f"{rater}.html").read_text()
    return json.loads(re.search("const data = (.*);", text)[1])


def write_votes(rater, outcomes):
    """Save votes as the page does. `outcomes` has one letter per post: win, tie or loss."""
    data = read_page_data(rater)
    votes = {}
    for item in data["items"]:
        outcome = outcomes[int(item["texts"][0][-1])]
        is_first_on_left = "first" in item["texts"][0]
        side = "BA"[is_first_on_left == (outcome == "w")]
        votes[item["item"]] = "tie" if outcome == "t" else side
    header = {"format": "s3msd.votes", "version": 1, "study": data["study"], "rater": rater}
    path = Path(f"{rater}.json")
    path.write_text(json.dumps(header | {"votes": votes}))
    return path


def test_annotation_pages_are_blind_and_shuffled(annotation_pages):
    assert not any("method-" in (STUDY_DIRECTORY / f"{rater}.html").read_text() for rater in RATERS)
    left_texts = [[item["texts"][0] for item in read_page_data(rater)["items"]] for rater in RATERS]
    assert {text.split()[0] for texts in left_texts for text in texts} == {"first", "second"}
    assert len({tuple(text[-1] for text in texts) for texts in left_texts}) == 3


def test_count_votes_uses_majority_or_consensus(annotation_pages):
    files = list(map(write_votes, RATERS, ["wwwtlw", "wwttll", "wlwtlt"], strict=True))
    result = count_votes(STUDY_DIRECTORY, files)
    assert result["splits"] == {"train": {"win": 3, "tie": 1, "loss": 1}}
    assert result["unsettled"] == 1
    # Of 18 pairs of raters 11 agree; the 18 votes are 8 wins, 5 ties and 5 losses.
    chance = (64 + 25 + 25) / 324
    assert result["fleiss_kappa"] == pytest.approx((11 / 18 - chance) / (1 - chance))
    assert len(read_page_data("consensus")["items"]) == 1
    settled = count_votes(STUDY_DIRECTORY, [*files, write_votes("consensus", ".....l")])
    assert (settled["splits"]["train"]["loss"], settled["unsettled"]) == (2, 0)


def test_consensus_page_includes_resolved_items(annotation_pages):
    files = list(map(write_votes, RATERS, ["wwwwww", "wwwwtt", "wwwwwl"], strict=True))
    count_votes(STUDY_DIRECTORY, files)
    first = write_votes("consensus", ".....l")
    write_votes("rater-3", "wwwwll")  # This rater changes a vote.
    assert count_votes(STUDY_DIRECTORY, [*files, first])["unsettled"] == 1
    settled = count_votes(STUDY_DIRECTORY, [*files, write_votes("consensus", "....tl")])
    assert settled["splits"]["train"] == {"win": 4, "tie": 1, "loss": 1}


def test_count_votes_rejects_invalid_files(annotation_pages):
    files = [write_votes(rater, "wwwwww") for rater in RATERS]
    saved_votes = json.loads(files[2].read_text())
    for paths, change, message in [
        (files[:2], {}, "rater-3 is missing"),
        ([*files, files[0]], {}, "second file from rater-1"),
        ([Path("absent.json")], {}, "absent.json does not exist"),
        (files, {"study": "other"}, "another study"),
        (files, {"votes": {}}, "Ask rater-3 to finish"),
    ]:
        files[2].write_text(json.dumps(saved_votes | change))
        with pytest.raises(InputError, match=message):
            count_votes(STUDY_DIRECTORY, paths)


def test_identical_explanations_are_unrated_ties(posts):
    pairs = [(posts[0], "first 0", "second 0"), (posts[1], "the same", "the  same")]
    write_annotation_pages(STUDY_DIRECTORY, ("one", "two"), pairs, "Is it sarcastic?")
    assert "same" not in json.dumps([item["texts"] for item in read_page_data("rater-1")["items"]])
    result = count_votes(STUDY_DIRECTORY, [write_votes(rater, "w") for rater in RATERS])
    assert result["splits"] == {"train": {"win": 1, "tie": 1, "loss": 0}}
    assert result["identical"] == 1


def test_study_command_rejects_directory_without_key(capsys):
    assert main(["study", ".", "rater-1.json"]) == 1
    assert "has no valid key.json" in capsys.readouterr().err


def open_page(context, path):
    tab = context.new_page()
    tab.goto(path.absolute().as_uri())
    return tab


@pytest.mark.slow
def test_annotation_page_persists_votes_and_links_skipped_post(annotation_pages, browser):
    from playwright.sync_api import expect

    context = browser.new_context(offline=True)
    first, second = (open_page(context, STUDY_DIRECTORY / "rater-1.html") for _ in range(2))
    assert first.get_by_text(re.compile(r"Is it sarcastic\? (Yes|No)\.")).count() == 6
    assert first.title() != "hit"
    assert first.evaluate("[...document.images].filter(i => i.naturalWidth).length") == 6
    for index in (0, 1, 2, 5):
        first.locator("fieldset").nth(index).get_by_text("A: ").click()
    first.keyboard.press("ArrowDown")
    second.locator("fieldset").nth(3).get_by_text("A: ").click()
    expect(first.get_by_role("status")).to_have_text("5 of 6 answered.")
    expect(first.get_by_role("button")).to_be_disabled()
    first.evaluate("scrollTo(0, 0)")
    first.get_by_role("link", name="Go to post 5").click()
    expect(first.locator("legend").nth(4)).to_be_in_viewport()

    reopened = open_page(context, STUDY_DIRECTORY / "rater-1.html")
    expect(reopened.locator("legend").nth(4)).to_be_in_viewport()
    expect(reopened.locator("input[value=A]:checked")).to_have_count(5)


@pytest.mark.slow
def test_study_end_to_end(tiny_model, tmp_path, capsys, request):
    project = Project.create(tmp_path / "project", tiny_model())
    runs = {"iterated": [{"method": method, "seed": 0} for method in ("s3", "star")]}
    runs["compared"] = [{"first": "s3", "second": "star", "seed": 0}]
    project.edit(runs=runs, prompt=FREE_FORM, train={"epochs": 1, "learning_rate": 0.02})
    project.run_in_process()
    directory = project.root / "runs/tiny/comparisons/s3-star-seed0"
    pairs = {item["item"]: item["texts"] for item in read_json(directory / "key.json")["items"]}
    differing = {item for item, (first, second) in pairs.items() if first.split() != second.split()}

    browser = request.getfixturevalue("browser")
    for rater in RATERS:  # Each prefers s3, whichever side it is on.
        tab = open_page(browser.new_context(offline=True), directory / f"{rater}.html")
        assert tab.get_by_text("Is the caption sarcastic?").count() == len(differing) > 0
        for item in differing:
            labels = tab.locator(f"label:has([name='{item}'])")
            labels.nth(int(labels.all_text_contents()[0] != f" A: {pairs[item][0]}")).click()
        with tab.expect_download() as download:
            tab.get_by_role("button").click()
        download.value.save_as(download.value.suggested_filename)
    capsys.readouterr()
    assert main(["study", str(directory), *(f"{rater}.json" for rater in RATERS)]) == 0
    totals = pd.DataFrame(json.loads(capsys.readouterr().out)["splits"]).sum(axis=1).to_dict()
    assert totals == {"win": len(differing), "tie": 12 - len(differing), "loss": 0}
