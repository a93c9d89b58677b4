// `node vercel.cjs PROVIDER PROMPT MODEL...` prints each model's answer, after a tool loop.
const { readFileSync } = require("node:fs");
const { jsonSchema, stepCountIs, streamText, tool } = require("ai");

const [provider, prompt, ...models] = process.argv.slice(2);
const door = { baseURL: process.env.DOOR_URL + "/v1", apiKey: process.env.STREAMSUP_TOKEN };
const providers = {
  openai: () => require("@ai-sdk/openai").createOpenAI(door),
  anthropic: () => require("@ai-sdk/anthropic").createAnthropic(door),
  "openai-compatible": () =>
    require("@ai-sdk/openai-compatible").createOpenAICompatible({ name: "streamsup", ...door }),
};

const read = tool({
  inputSchema: jsonSchema({
    type: "object",
    properties: { path: { type: "string" } },
    required: ["path"],
  }),
  execute: async ({ path }) => readFileSync(path, "utf8"),
});
const mark = { anthropic: { cacheControl: { type: "ephemeral" } } };

async function main() {
  for (const model of models) {
    const result = streamText({
      model: providers[provider]()(model),
      messages: [{ role: "user", content: prompt, providerOptions: mark }],
      tools: { read },
      stopWhen: stepCountIs(3),
      onError: ({ error }) => {
        console.error(error);
        process.exitCode = 1;
      },
    });
    console.log(await result.text);
  }
}

main();
