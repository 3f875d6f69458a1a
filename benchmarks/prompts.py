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

_LETTER = """Dear Ms Alder,

Thank you for your letter of 3 March about the late delivery of your order. We have looked into \
what happened, and found that the parcel was held at the depot for six days because its label was \
damaged. We are sorry for the trouble that this caused you. We have refunded the cost of postage, \
and you should see the money in your account within five working days."""
_SETTINGS = """{
  "name": "orchard",
  "version": "2.4.1",
  "server": {"host": "localhost", "port": 8080, "workers": 4, "timeout_seconds": 30},
  "database": {"engine": "postgres", "pool_size": 10, "retry": true},
  "logging": {"level": "warning", "file": "/var/log/orchard.log", "keep_days": 14}
}"""
_QUERY = """SELECT c.name, COUNT(o.id) AS orders, SUM(o.amount) AS total
FROM customers c
JOIN orders o ON o.customer_id = c.id
WHERE o.placed_at >= '2023-01-01' AND o.status <> 'cancelled'
GROUP BY c.name
HAVING SUM(o.amount) > 500
ORDER BY total DESC
LIMIT 20;"""
_ESSAY = """The honey bee lives in colonys of up to sixty thousand workers. Each worker gathers \
nectar from flowers and carries it back to the hive, where it is passed from bee to bee untill \
most of its water is gone. The honey is then stored in wax cells, and keeps the colony alive \
through the winter, when their are no flowers."""
_PAGE = """<nav class="menu">
  <ul>
    <li><a href="/index.html">Home</a></li>
    <li><a href="/products.html">Our products</a></li>
    <li><a href="/about.html">About the company</a></li>
    <li><a href="/contact.html">Write to us</a></li>
  </ul>
</nav>"""
_RECIPE = """1. Heat the oven to 180 degrees and line a tin with paper.
2. Beat the butter and the sugar until they are pale and soft.
3. Add the eggs one at a time, and then fold in the flour.
4. Spoon the mixture into the tin and smooth the top.
5. Bake for forty minutes, and leave it to cool on a rack."""
_SCRIPT = """function debounce(callback, delay) {
  let timer = null;
  return function (...args) {
    if (timer !== null) {
      clearTimeout(timer);
    }
    timer = setTimeout(() => {
      timer = null;
      callback.apply(this, args);
    }, delay);
  };
}"""
_ROWS = """date,station,rain_mm,wind_kmh
2024-05-01,Harbour,3.2,18
2024-05-02,Harbour,0.0,11
2024-05-03,Airfield,12.7,34
2024-05-04,Airfield,5.1,27
2024-05-05,Ridge,0.4,42"""

PROMPTS = {
    "copying": [
        f"Rename the function to `report`, and give all the code again.\n\n```python\n{_CODE}\n```",
        f"Give this table again with the header row in capitals.\n\n{_TABLE}",
        f"Give this letter again, word for word, but address it to Mr Birch.\n\n{_LETTER}",
        f"Change the port to 9090, and give the whole file again.\n\n```json\n{_SETTINGS}\n```",
        f"Change the year to 2024, and give the whole query again.\n\n```sql\n{_QUERY}\n```",
        f"Correct the spelling mistakes in this text, and change nothing else.\n\n{_ESSAY}",
        f"Add a link to /jobs.html at the end, and give all the HTML again.\n\n{_PAGE}",
        f"Give these steps again with dashes in place of the numbers.\n\n{_RECIPE}",
        f"Rename `delay` to `wait`, and give all the code again.\n\n```js\n{_SCRIPT}\n```",
        f"Give this CSV file again, with Harbour changed to Quay.\n\n{_ROWS}",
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
