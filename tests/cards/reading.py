"""Reads a card as the Hub's library and a Markdown parser do."""

from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


class ReadCard:
    def __init__(self, data):
        card = ModelCard(data.decode())
        self.metadata, self.text = card.data.to_dict(), card.text
        self.blocks = PARSER.parse(card.text)
        self.inline = [child for block in self.blocks for child in block.children or ()]
        self.links = [token.attrs["href"] for token in self.inline if token.type == "link_open"]
        self.pictures = [token.attrs["src"] for token in self.inline if token.type == "image"]
        self.commands = [token.content.strip() for token in self.blocks if token.type == "fence"]

    @property
    def table(self):
        """The first table's rows, by their first cell."""
        rows = []
        for token in self.blocks:
            if token.type == "tr_open":
                rows.append([])
            elif token.type == "inline" and rows:
                rows[-1].append("".join(child.content for child in token.children))
            elif token.type == "table_close":
                break
        return {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[1:]}
