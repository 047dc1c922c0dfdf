// Close one model turn through toolfleet's HTTP API. It needs Node 18 or newer, and no package.
//
//   toolfleet demo --serve          # prints TOOLFLEET_URL and TOOLFLEET_TOKEN; export them
//   node examples/node/close-turn.mjs

import { setTimeout as sleep } from "node:timers/promises";

const { TOOLFLEET_URL: url = "http://127.0.0.1:8000", TOOLFLEET_TOKEN: token } = process.env;

// Every request here is safe to send again, so a dropped connection or a 503 is simply retried.
async function api(path, body, tries = 4) {
  const response = await fetch(`${url}/v1${path}`, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${token}`, "content-type": "application/json" },
    body: body && JSON.stringify(body),
  }).catch(() => null);
  if ((!response || response.status === 503) && tries > 1) {
    await sleep(1000 * (response?.headers.get("retry-after") ?? 1));
    return api(path, body, tries - 1);
  }
  if (!response) throw new Error(`Nothing answers at ${url}. Is the server running?`);
  const answer = await response.json();
  if (!response.ok) throw new Error(`${answer.code}: ${answer.detail}`);
  return answer;
}

// Stands in for your model: a scripted Chat Completions response with two calls.
function model(_history, _tools) {
  const call = (id, name, args) => ({ id, type: "function", function: { name, arguments: JSON.stringify(args) } });
  const tool_calls = [
    call("call_1", "get_order", { order_id: "A-103" }),
    call("call_2", "create_ticket", { subject: "When will order A-103 arrive?" }),
  ];
  const message = { role: "assistant", content: null, tool_calls };
  return { object: "chat.completion", choices: [{ message, finish_reason: "tool_calls" }] };
}

async function main() {
  if (!token) throw new Error("Set TOOLFLEET_TOKEN to a token that submits.");

  // The actor comes from your login, never from the model.
  const actor = { tenant: "acme", id: "u-17", roles: ["verified"] };
  const query = new URLSearchParams({ tenant: actor.tenant, actor: actor.id, format: "openai-chat" });
  for (const role of actor.roles) query.append("role", role);
  const { tools } = await api(`/tools?${query}`);
  console.error(`Tools: ${tools.map((tool) => tool.function.name).join(", ")}`);

  const history = [{ role: "user", content: "Where are my mugs?" }];
  const response = model(history, tools);
  history.push(response.choices[0].message);

  // `turn` names this model turn for good: use the id under which you stored the model's message.
  const submission = { actor, conversation: "node-example", turn: "message-1", response };
  let turn;
  do turn = await api("/turns?wait=20", submission);
  while (turn.messages === null); // 202: it still runs, and posting it again only joins it

  history.push(...turn.messages);
  console.error(`Outcome: ${turn.outcome}${turn.replayed ? " (replayed: nothing ran again)" : ""}`);
  console.log(JSON.stringify(turn.messages, null, 2));
}

main().catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
