"""Prompts of real text, for benchmarks in which what the model says matters."""

_CODE = '''def summarize(orders):
    """Return the count, the total and the largest amount for each customer."""
    result = {}
    for order in orders:
        customer = order["customer"]
        if customer not in result:
            result[customer] = {"count": 0, "total": 0.0, "largest": 0.0}
        entry = result[customer]
        entry["count"] += 1
        entry["total"] += order["amount"]
        if order["amount"] > entry["largest"]:
            entry["largest"] = order["amount"]
    return result'''
_TABLE = """| part | material | made by | checked for |
|---|---|---|---|
| camshaft | chilled cast iron | casting and grinding | wear on the lobes |
| crankshaft | forged alloy steel | forging and turning | cracks near the journals |
| piston | aluminium and silicon | casting and machining | scuffing on the skirt |
| exhaust valve | nickel alloy | forging and welding | burning at the seat |
| cylinder liner | grey cast iron | spinning and honing | polish in the bore |"""

PROMPTS = {
    "copying": [
        f"Rename the function to `report`, and give all the code again.\n\n```python\n{_CODE}\n```",
        f"Give this table again with the header row in capitals.\n\n{_TABLE}",
    ],
    "prose": [
        "Write a short story about a lighthouse keeper who receives an odd letter.",
        "Why is the sky blue by day and red at sunset?",
    ],
    "chat": [
        "What should I think about before adopting a dog?",
        "Explain how a four-stroke engine works.",
    ],
    "code": [
        "Write a Python function that merges two sorted lists, with a docstring and an example.",
        "Write an SQL query for the three customers with the highest total of orders. Explain it.",
    ],
}
