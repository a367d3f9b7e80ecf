import { fetchGauges, fetchModel, sleep } from "./api.js";
import { byId, setText } from "./dom.js";

const POLL_MS = 1000;

async function showModel() {
  const model = await fetchModel();
  setText(byId("model"), `${model.id} · context ${model.max_model_len.toLocaleString("en")}`);
}

async function showLoad() {
  const gauge = await fetchGauges();
  const cache = `KV cache ${(100 * gauge("kv_cache_usage_perc")).toFixed(1)}% used`;
  const requests = `${gauge("num_requests_running")} running · ${gauge("num_requests_waiting")} waiting`;
  setText(byId("load"), `${cache} · ${requests}`);
}

// The model is asked for each time, as the server may have been restarted with another.
export async function watchServer() {
  for (; ; await sleep(POLL_MS)) {
    if (document.hidden) continue;
    try {
      await showModel();
      await showLoad();
    } catch (error) {
      setText(byId("load"), error.message);
    }
  }
}
