"""Keys and tokens that say by their first letters what they are."""

_PREFIXES = (
    r"gh[pousr]_|github_pat_|gl(?:pat|ptt|rt|dt|oas|cbt|soat|ffct|imt|agent)-"
    r"|glsa_|glc_|xox[abeoprs][-.]|xapp-|whsec_|AIza|GOCSPX-|ya29\."
    r"|pypi-AgE|shp(?:at|ca|pa|ss)_|do[opr]_v1_|dp\.(?:pt|st|ct|sa)\.|hv[sb]\.|lin_api_|PMAK-|NRAK-|ATATT"
    r"|dckr_[po]at_|sq0(?:atp|csp)-|tskey-|AGE-SECRET-KEY-1|sntry[su]_|rubygems_|figd_|xkeysib-"
    r"|pscale_(?:pw|tkn|oauth)_|HRKU-|SWMTKN-|BBDC-|CLOJARS_|ops_eyJ|tvly-|dt0c01\.|bedrock-api-key-"
)
PREFIXED = (
    r"(?:sk|rk|pk)[-_][\w-]{16,}"  # ours, and those of many vendors
    rf"|(?:{_PREFIXES})[\w+/=-]{{12,}}(?:\.[\w-]{{6,}})*"
    r"|(?:npm_|hf_|gsk_|xai-|pplx-|r8_|sbp_|dapi|ntn_|nfp_|sq[upa]_|cfat_|vcp_|ATBB)[A-Za-z0-9]{32,}"
    r"|\d{8,10}:AA[\w-]{33}"  # Telegram
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}"
    r"|SG\.[\w-]{20,}\.[\w-]{40,}"
    r"|eyJ[\w-]{5,}\.[\w-]*(?:\.[\w-]*)?"  # a JWT
    r"|hooks\.slack\.com/(?:services|workflows|triggers)/[\w/]{30,}"
    r"|discord(?:app)?\.com/api/webhooks/\d+/[\w-]{30,}"
)
