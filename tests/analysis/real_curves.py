"""Shares of rounds that accept at least 1, 2, ... drafts on real Qwen servers, from their users' reports."""

# fmt: off
WORKING = {
    # github.com/dreamference/ling-engine
    "27B, DFlash2, agents":
        [.842, .689, .571, .466, .382, .307, .242, .192, .157, .125, .099, .081, .063, .046, .036],
    "27B, DFlash2, agents on another engine":
        [.859, .707, .57, .463, .377, .301, .235, .185, .154, .125, .098, .079, .063, .047, .036],
    # github.com/lukaLLM/DFlash_Qwen3.6_27B_LlamaCPP
    "27B, LiveCodeBench":
        [.827, .624, .461, .34, .253, .191, .144, .11, .086, .067, .053, .042, .034, .026, .02],
    "27B with n-grams, LiveCodeBench":
        [.825, .62, .454, .33, .244, .182, .136, .104, .079, .061, .048, .037, .028, .022, .017],
    "27B, MATH-500": [.911, .802, .696, .602, .53, .466, .411, .365, .321, .28],
    # github.com/noonghunna/club-3090
    "27B, one prompt": [.88, .788, .644, .534, .435],
    # github.com/tranphuc15122004/Guided-DFlash
    "4B, GSM8K":
        [.887, .747, .62, .526, .447, .378, .323, .282, .243, .208, .18, .152, .129, .108, .09],
    # github.com/eugr/spark-vllm-docker
    "27B, DSpark": [.576, .378, .266, .2, .15, .111, .081],
    "27B, DSpark 2": [.788, .636, .527, .429, .354],
    # github.com/syv-ai/qwen38-27b-rtx3090
    "27B, MTP": [.74, .5, .34, .24],
    "27B, MTP, greedy": [.77, .55, .4, .3],
    # github.com/local-inference-lab/rtx6kpro
    "397B, MTP": [.85, .67, .51, .36, .31],
}
# fmt: on
BROKEN = [0.34] + [0] * 14  # github.com/vllm-project/speculators, issue 613
