// The openai client's own agent loop: node agent.cjs BASE_URL plain|streamed QUESTION. Prints what came of it as JSON.
// This is CommonJS because only `require` looks in NODE_PATH, and the packages are installed outside the checkout.
const { OpenAI } = require("openai");

async function main(baseURL, mode, question) {
  const cities = [];
  const getWeather = {
    name: "get_weather",
    description: "The weather in a city now.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
    parse: JSON.parse,
    function: ({ city }) => {
      cities.push(city);
      return { celsius: 17 };
    },
  };
  const client = new OpenAI({ baseURL, apiKey: "none", maxRetries: 0 });
  const runner = client.chat.completions.runTools({
    model: "granite",
    messages: [{ role: "user", content: question }],
    tools: [{ type: "function", function: getWeather }],
    temperature: 0,
    max_completion_tokens: 200,
    stream: mode === "streamed",
  });
  const [choice] = (await runner.finalChatCompletion()).choices;
  console.log(JSON.stringify({ cities, finish: choice.finish_reason, answer: choice.message.content }));
}

main(...process.argv.slice(2));
