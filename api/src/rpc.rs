//! The generated gRPC messages and services.

tonic::include_proto!("rouse.v1");

impl Tier {
    /// The tier as users read it, in `/status` and `x-rouse-tier`.
    pub fn label(self) -> &'static str {
        match self {
            Self::Remote => "remote",
            Self::Cached => "cached",
            Self::Parked => "parked",
            Self::Serving => "serving",
        }
    }
}

impl Phase {
    pub fn holds_device(self) -> bool {
        matches!(self, Self::Loading | Self::Serving | Self::Draining)
    }

    /// What a worker reports from the moment that it takes an order for `tier`. It changes at once,
    /// so that no report shows memory as free which the order has put to use.
    pub fn ordered(self, tier: Tier) -> Self {
        match (self, tier) {
            (Self::Draining | Self::Fetching | Self::Parked, Tier::Serving) => Self::Loading,
            (_, Tier::Serving) => self,
            (Self::Loading | Self::Serving, _) => Self::Draining,
            _ => self,
        }
    }
}

impl Sampling {
    /// Draws from the model's own distribution, unchanged.
    pub fn neutral() -> Self {
        Self { temperature: 1.0, top_p: 1.0, repetition_penalty: 1.0, ..Self::default() }
    }
}

impl Description {
    pub fn adapted_revision(base: &str, adapter: &str) -> String {
        format!("{base}+{adapter}")
    }

    /// The revision of the weights, and the id of the adapter, which is empty if there is none.
    pub fn split_revision(revision: &str) -> (&str, &str) {
        revision.split_once('+').unwrap_or((revision, ""))
    }
}

impl Rates {
    /// For a model that has not been measured: a request takes a second.
    pub const UNMEASURED: Self =
        Self { prefill_tokens_per_second: 10_000.0, step_seconds: 0.01, prompt_tokens: 1000.0, output_tokens: 90.0 };

    /// How long `replicas` take over `requests` that are all there. Prompts are read one after
    /// another, and up to `max_batch` replies share their steps.
    pub fn seconds_for(&self, requests: u32, replicas: u32, max_batch: u32) -> f64 {
        let each = requests.div_ceil(replicas.max(1));
        let prefill = self.prompt_tokens / self.prefill_tokens_per_second.max(f32::EPSILON);
        let batches = each.div_ceil(max_batch.max(1));
        f64::from(each as f32 * prefill + batches as f32 * self.output_tokens * self.step_seconds)
    }
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.prompt_tokens += other.prompt_tokens;
        self.cached_tokens += other.cached_tokens;
        self.completion_tokens += other.completion_tokens;
    }
}

impl Access {
    /// The settings that are taken from a Secret.
    pub const NAMES: [&str; 9] = [
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_REGION",
        "AWS_DEFAULT_REGION",
        "AWS_ENDPOINT_URL",
        "AWS_ENDPOINT_URL_S3",
        "HF_TOKEN",
        "HF_ENDPOINT",
    ];

    pub fn get(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// A store's complaint may quote what it was sent.
    pub fn redact(&self, text: String) -> String {
        let secrets = Self::NAMES.iter().filter(|name| name.contains("KEY") || name.contains("TOKEN"));
        secrets.filter_map(|name| self.get(name)).fold(text, |text, secret| text.replace(secret, "[hidden]"))
    }
}

impl std::fmt::Debug for Access {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.settings.keys()).finish()
    }
}
