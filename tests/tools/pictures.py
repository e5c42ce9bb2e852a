"""The app's screen as a picture. It needs the DejaVu Sans Mono font."""

from functools import cache

from PIL import Image, ImageDraw, ImageFont
from textual._context import visible_screen_stack

SIZE, WIDTH, HEIGHT, MARGIN = 15, 9, 18, 12  # the font's size, a cell's, and the frame's
DOTS = ((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3))  # of braille, bit by bit
# Drawn by hand, since a font's lines do not quite meet: left, top, right, bottom.
BOXES = {
    "─": (0, 9, 8, 9),
    "━": (0, 8, 8, 10),
    "│": (4, 0, 4, 17),
    "╸": (0, 8, 4, 10),
    "┃": (3, 0, 5, 17),
    "▌": (0, 0, 3, 17),
    **{block: (0, 18 - round(18 * n / 8), 8, 17) for n, block in enumerate("▁▂▃▄▅▆▇█", 1)},
}
CORNERS = {"╭": (4, 9, 30, 40), "╮": (-20, 9, 4, 40), "╰": (4, -20, 30, 9), "╯": (-20, -20, 4, 9)}


def capture(app):
    """Quick, so that an animation can take its frames now and draw them later."""
    # Reading the screen's text may have drawn it without what lies behind a dialog.
    app.screen.refresh()
    visible_screen_stack.set(app._background_screens)
    return list(app.screen._compositor.render_strips())


def picture(strips, scale=1):
    width, height, margin = WIDTH * scale, HEIGHT * scale, MARGIN * scale
    size = (strips[0].cell_length * width + 2 * margin, len(strips) * height + 2 * margin)
    image = Image.new("RGB", size, inks(next(iter(strips[0])).style)[1])
    for row, strip in enumerate(strips):
        x, y = margin, margin + row * height
        for text, style, _ in strip:
            ink, paper = inks(style)
            image.paste(paper, (x, y, x + len(text) * width, y + height))
            for character in text:
                if character != " ":
                    image.paste(ink, (x, y), glyph(character, bool(style.bold), scale))
                x += width
    return image


def inks(style):
    ink = tuple(style.color.get_truecolor()) if style.color else (211, 216, 226)
    paper = tuple(style.bgcolor.get_truecolor(foreground=False)) if style.bgcolor else (17, 20, 26)
    if style.dim:
        ink = tuple((one + other) // 2 for one, other in zip(ink, paper, strict=True))
    return (paper, ink) if style.reverse else (ink, paper)


@cache
def glyph(character, bold, scale):
    def scaled(left, top, right, bottom):
        return left * scale, top * scale, (right + 1) * scale - 1, (bottom + 1) * scale - 1

    mask = Image.new("L", (WIDTH * scale, HEIGHT * scale))
    pen = ImageDraw.Draw(mask)
    if character == "┤":
        pen.rectangle(scaled(*BOXES["│"]), 255)
        pen.rectangle(scaled(0, 9, 4, 9), 255)
    elif character in BOXES:
        pen.rectangle(scaled(*BOXES[character]), 255)
    elif character in CORNERS:
        pen.rounded_rectangle(scaled(*CORNERS[character]), 4 * scale, outline=255, width=scale)
    elif 0 <= (bits := ord(character) - 0x2800) < 256:
        for bit, (column, row) in enumerate(DOTS):
            if bits >> bit & 1:
                x, y = 1 + 4 * column, 1 + int(4.5 * row)
                pen.rounded_rectangle(scaled(x, y, x + 2, y + 2), scale, 255)
    else:
        pen.text((0, 14 * scale), character, 255, font(bold, scale), anchor="ls")
    return mask


@cache
def font(bold, scale):
    return ImageFont.truetype(f"DejaVuSansMono{'-Bold' * bold}.ttf", SIZE * scale)


def save_animation(path, frames):
    """`frames` are captures, each with its seconds. With one palette, a frame stores only its changes."""
    images = [picture(strips) for strips, _ in frames]
    width, height = images[0].size
    sheet = Image.new("RGB", (width, height * len(images)))
    for number, image in enumerate(images):
        sheet.paste(image, (0, number * height))
    palette = sheet.quantize(255, Image.Quantize.MAXCOVERAGE)
    first, *rest = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    durations = [round(1000 * seconds) for _, seconds in frames]
    first.save(path, save_all=True, append_images=rest, duration=durations, loop=0)
