"""Tools, environments, agents and rewards with images. A picture has one grey, which names it."""

import base64
import io
import json
import urllib.error
import urllib.request


def picture(grey, size=(8, 8)):
    import PIL.Image

    return PIL.Image.new("RGB", size, (grey,) * 3)


def encoded(grey):
    picture(grey).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def grey_of(image):
    return image.getpixel((0, 0))[0]


def look(how: str):
    """Shows a picture.

    Args:
        how: In which form.
    """
    parts = [{"type": "text", "text": "ab" * 500}, {"type": "image", "image": picture(2)}]
    forms = {"bare": picture(1), "parts": parts, "thin": picture(3, (900, 2))}
    return forms.get(how) or [{"type": "image", "image": how}]


class Screen:
    def reset(self, image):
        return {"screen": picture(grey_of(image) + 1), "hint": "go"}, {}

    def step(self, reply):
        return f"data:image/png;base64,{encoded(int(reply))}", 1.0, reply == "9"


def greys(prompts, completions, image, images, **_):
    """As TRL's. It logs what it sees, as the digits of one number each."""

    def seen(messages):
        parts = [x for each in messages if isinstance(each["content"], list) for x in each["content"]]
        return digits(part["image"] for part in parts if part["type"] == "image")

    def digits(pictures):
        return float("".join(str(grey_of(each)) for each in pictures) or 0)

    return [
        {"score": 0, "prompt": seen(x), "completion": seen(y), "column": grey_of(own), "all": digits(every)}
        for x, y, own, every in zip(prompts, completions, image, images)  # noqa: B905
    ]


def for_verl(solution_str, images):
    return len(images)


def post(chat, route, **body):
    request = urllib.request.Request(f"{chat.base_url}/{route}", json.dumps(body).encode())
    try:
        return json.load(urllib.request.urlopen(request))
    except urllib.error.HTTPError as error:
        return json.load(error)


def play(row, chat):
    """It shows the row's two further pictures after the same start, through the API that the row names."""
    (opening,), refused = row["prompt"], 0
    start, text = opening["content"][0]["image_url"]["url"], opening["content"][1]["text"]

    def ask(later):
        if row["case"] == "chat":
            shown = [{"type": "image_url", "image_url": {"url": later}}]
            return post(chat, "chat/completions", messages=[opening, {"role": "tool", "content": shown}])
        if row["case"] == "responses":
            first = [{"type": "input_image", "image_url": start}, {"type": "input_text", "text": text}]
            result = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": later}]}
            return post(chat, "responses", input=[{"role": "user", "content": first}, result])
        first = [block(start), {"type": "text", "text": text}]
        result = [{"type": "tool_result", "content": [block(later)]}]
        return post(chat, "messages", messages=[{"role": "user", "content": x} for x in (first, result)])

    def block(url):
        source = {"type": "base64", "data": url.partition(",")[2]}
        return {"type": "image", "source": source if url.startswith("data:") else {"type": "url", "url": url}}

    for later in [*row["later"], row["file"], f"file://{row['file']}", f"{chat.base_url}/models"]:
        refused += "error" in ask(later)
    return {"score": refused, "same": row["image"] == start}
