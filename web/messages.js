// What the nodes of each open workflow have said. comfyui/ui/runs.py sends their warnings.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { isLinked } from "./inputs.js";

// By workflow, then by execution id: { type, settings, warnings, status, report, error }.
const ofWorkflows = new WeakMap();
// By prompt id: the messages of the workflow that queued it, and its nodes as they were then.
const runs = new Map();
// A run's first events can arrive before its id does, so they wait for this.
let queued = Promise.resolve();

// Lists the nodes on the way to an execution id. "4:7" is node 7 in the subgraph of node 4.
function pathTo(executionId) {
  let graph = app.rootGraph ?? app.graph;
  return executionId.split(":").map((id) => {
    const node = graph?.getNodeById(id);
    graph = node?.subgraph;
    return node;
  });
}

// What a node of ours says is about these values. Other nodes' seeds change after each run.
function settingsOf(node) {
  if (!node?.comfyClass?.includes("GGUF")) return "";
  const typed = node.widgets?.filter(({ name }) => !isLinked(node, name));
  return JSON.stringify(typed?.map(({ value }) => (typeof value === "object" ? null : value)));
}

// Returns the messages that hold in the open workflow. Each node has its own, and a subgraph's
// node also has those from inside it, whose `source` is the node that said them.
export function messagesByNode() {
  const found = new Map();
  for (const [id, said] of ofWorkflows.get(app.extensionManager.workflow.activeWorkflow) ?? []) {
    const path = pathTo(id);
    const source = path.at(-1);
    if (source?.comfyClass !== said.type || settingsOf(source) !== said.settings) continue;
    for (const node of path) found.set(node, [...(found.get(node) ?? []), { ...said, source }]);
  }
  return found;
}

function say({ messages, nodes }, id, fields) {
  const now = nodes.get(id);
  if (!now) return;
  const before = messages.get(id);
  const isTheSame = before?.type === now.type && before.settings === now.settings;
  messages.set(id, { ...(isTheSame && before), ...now, ...fields });
}

const HANDLERS = {
  // This opens each run. What ComfyUI has not cached will run again, or be cut off by an error.
  execution_cached({ messages }, { nodes }) {
    for (const [id, said] of messages) {
      if (nodes.includes(id)) delete said.error;
      else messages.delete(id);
    }
  },
  "lazygguf.messages"(run, { nodes }) {
    for (const said of run.messages.values()) Object.assign(said, { warnings: [], status: "" });
    for (const [id, fields] of Object.entries(nodes)) say(run, id, fields);
  },
  executed(run, { display_node, output }) {
    if (!run.nodes.get(display_node)?.type.includes("GGUF") || !Array.isArray(output?.text)) return;
    say(run, display_node, { report: output.text.join("\n\n") });
  },
  // The editor's own panel shows an error's message only after a click, far down in a report.
  execution_error(run, { node_id, exception_type, exception_message }) {
    if (!exception_type?.startsWith("lazygguf.errors.")) return;
    say(run, node_id, { error: exception_message.trim() });
  },
  execution_success: (run, { prompt_id }) => runs.delete(prompt_id),
};

function newRun(prompt) {
  const workflow = app.extensionManager.workflow.activeWorkflow ?? {};
  if (!ofWorkflows.has(workflow)) ofWorkflows.set(workflow, new Map());
  const nodes = Object.entries(prompt?.output ?? {}).map(([id, { class_type }]) => [
    id,
    { type: class_type, settings: settingsOf(pathTo(id).at(-1)) },
  ]);
  return { messages: ofWorkflows.get(workflow), nodes: new Map(nodes) };
}

function takeAnswer(run, answer) {
  if (answer?.prompt_id) runs.set(answer.prompt_id, run);
  // ComfyUI has refused these nodes, as when a file is gone.
  for (const [id, { dependent_outputs = [] }] of Object.entries(answer?.node_errors ?? {})) {
    for (const each of [id, ...dependent_outputs]) run.messages.delete(each);
  }
}

export function followRuns() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (number, prompt, ...rest) {
    const run = newRun(prompt);
    const request = queuePrompt.call(this, number, prompt, ...rest);
    const answer = Promise.resolve(request).catch((error) => error?.response);
    queued = queued.then(async () => takeAnswer(run, await answer)).catch(console.error);
    return request;
  };
  for (const [event, handle] of Object.entries(HANDLERS)) {
    api.addEventListener(event, async ({ detail }) => {
      await queued;
      if (runs.has(detail.prompt_id)) handle(runs.get(detail.prompt_id), detail);
    });
  }
}
