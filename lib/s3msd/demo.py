"""`s3msd demo`: a page on localhost for trying a model."""

import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image

from s3msd.evaluation.visualization import overlay_attention
from s3msd.predictor import Predictor
from s3msd.utils.errors import InputError
from s3msd.utils.images import load_image

DemoOutput = tuple[str, str, Image.Image | None]
"""The answer, the explanation and the attention heatmap."""
EMPTY_OUTPUT: DemoOutput = "", "", None


def run_demo(path: str, port: int | None) -> None:
    """Serve the demo, storing uploads in a private directory that is deleted on exit."""
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory() as upload_directory:
        os.environ["GRADIO_TEMP_DIR"] = upload_directory
        serve_page(build_page(path), port)


def build_page(path: str) -> Any:
    if not find_spec("gradio"):
        raise InputError("The demo needs Gradio. Run `pip install 's3msd[demo]'`.")
    import gradio as gr

    model = Predictor(path)

    def predict_post(file: str | None, caption: str) -> DemoOutput:
        if not file:
            return "Upload an image first.", "", None
        try:
            prediction = model.predict(file, caption)
            attention = model.compute_attention(file, caption, prediction)
            heatmap = attention and overlay_attention(load_image(file), *attention)
        except InputError as error:
            return f"Not answered: {str(error).replace(file, Path(file).name)}", "", None
        except Exception as error:
            traceback.print_exc()
            return f"Not answered: {type(error).__name__}. See the terminal's traceback.", "", None
        label = ("No", "Yes")[prediction.label]
        summary = f"{label} (probability of yes: {prediction.probability:.2f}) {prediction.note}"
        return summary.strip(), prediction.explanation, heatmap

    def handle_submit(file: str | None, caption: str) -> Iterator[tuple[object, str]]:
        yield gr.skip(), "Answering…"
        yield ((file, caption), predict_post(file, caption)), ""

    def get_current_output(
        file: str | None, caption: str, last: tuple[object, DemoOutput]
    ) -> DemoOutput:
        return last[1] if last[0] == (file, caption) else EMPTY_OUTPUT

    with gr.Blocks(title="S³-MSD", analytics_enabled=False) as page, gr.Row():
        with gr.Column():
            image = gr.Image(label="Image", sources=["upload"], buttons=[], height=400)
            # Skip Gradio's decoder, which would fail before `load_image` can report the cause.
            image.preprocess = lambda upload: upload and upload.path
            caption = gr.Textbox("", label="Caption")
            submit = gr.Button("Submit", variant="primary")
            status = gr.Markdown()
        with gr.Column():
            # Use text boxes, since Markdown would render markup that the caption induced.
            title = "Attention, averaged over layers: yellow is the maximum, purple is zero"
            outputs = [
                gr.Textbox(label=model.question, interactive=False),
                gr.Textbox(label="Explanation", lines=3, interactive=False),
                gr.Image(label=title, format="png", interactive=False, buttons=["download"]),
            ]
        # Display an output only while the inputs that produced it are unchanged.
        last = gr.State((None, EMPTY_OUTPUT))
        inputs = [image, caption]
        options = {"trigger_mode": "always_last", "show_progress": "hidden"}
        gr.on([submit.click, caption.submit], handle_submit, inputs, [last, status], **options)
        change_events = [image.change, caption.change, last.change]
        gr.on(change_events, get_current_output, [*inputs, last], outputs, **options)
    return page


def serve_page(page: Any, port: int | None, wait: bool = True) -> str:
    """Serve `page` on loopback, with system fonts so that none are downloaded."""
    import gradio as gr

    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    _, url, _ = page.launch(
        server_name="127.0.0.1",
        server_port=port,
        share=False,
        theme=theme,
        footer_links=[],
        quiet=True,
        prevent_thread_lock=True,
    )
    print(f"Open {url} in a browser. Press Ctrl-C to stop.", flush=True)
    if wait:
        page.block_thread()
    return str(url)
