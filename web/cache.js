// The disk cache's folder, as CLIP Disk Cache (GGUF) shows it. All those nodes share one folder.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { button } from "./elements.js";

let contents;
let requests = Promise.resolve();
let isWaiting = false;

// One at a time, so that an older answer cannot replace a newer one.
function request(method) {
  requests = requests.then(async () => {
    isWaiting = false;
    try {
      contents = await (await api.fetchApi("/lazygguf/cache", { method })).json();
    } catch {
      contents = { error: "The server does not say what the cache holds." };
    }
  });
  return requests;
}

export function readCacheFolder() {
  if (!isWaiting) request("GET");
  isWaiting = true;
}

const sizeText = ({ entries, size }) => `${entries} ${entries === 1 ? "entry" : "entries"}, ${size}`;

export function cacheFolderText() {
  if (!contents) return "";
  return `\n${contents.error ?? `${sizeText(contents)} in ${contents.folder}`}`;
}

async function emptyCache() {
  await request("GET");
  if (contents.error) return;
  const isConfirmed = await app.extensionManager.dialog.confirm({
    title: "Empty the disk cache?",
    message:
      `This removes ${sizeText(contents)}, from ${contents.folder}. Other files there stay. ` +
      "Each prompt is encoded again when it is next needed.",
  });
  if (isConfirmed) await request("DELETE");
}

export const emptyCacheButton = () => button("", "Empty the cache", emptyCache);

api.addEventListener("lazygguf.messages", ({ detail }) => {
  if (Object.values(detail.nodes).some(({ status }) => status)) readCacheFolder();
});
