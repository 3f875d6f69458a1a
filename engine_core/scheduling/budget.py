"""The two budgets of a step."""


class Budget:
    """A request scheduled for n tokens costs n tokens, and n + `extra_rows` input rows.

    The extra rows are the drafter's. They are charged for requests that really run, never set
    aside for every slot.
    """

    __slots__ = ("extra_rows", "rows", "tokens")

    def __init__(self, tokens: int, rows: int, extra_rows: int) -> None:
        self.tokens, self.rows, self.extra_rows = tokens, rows, extra_rows

    def room(self) -> int:
        """The most tokens that one more request could have. It may be negative."""
        rows = self.rows - self.extra_rows
        return rows if rows < self.tokens else self.tokens

    def room_for_decodes(self) -> int:
        return min(self.tokens, self.rows // (1 + self.extra_rows))

    def room_for_more(self) -> int:
        """For drafts, or further tokens, of requests that have paid their extra rows already."""
        return min(self.tokens, self.rows)

    def charge(self, tokens: int, requests: int = 1) -> None:
        self.tokens -= tokens
        self.rows -= tokens + requests * self.extra_rows

    def charge_drafts(self, drafts: int) -> None:
        self.tokens -= drafts
        self.rows -= drafts

    def refund(self, tokens: int) -> None:
        self.tokens += tokens
        self.rows += tokens + self.extra_rows
