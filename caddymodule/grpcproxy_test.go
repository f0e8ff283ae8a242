package caddymodule

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cli/grpcproxy"
)

func translate(args ...string) (text string, notes []string, _ error) {
	set := pflag.NewFlagSet("start", pflag.ContinueOnError)
	set.Usage = func() {}
	flags := grpcproxy.NewFlags(set)
	if err := set.Parse(args); err != nil {
		return "", nil, err
	}
	return flags.Translate()
}

func TestGRPCProxysFlagsBecomeOptions(t *testing.T) {
	for line, want := range map[string]string{
		"":                                    `"endpoints":["127.0.0.1:2379"]`,
		"--listen-addr=:2379":                 `"listen":[":2379"]`,
		"--listen-addr=[::1]:2379":            `"listen":["[::1]:2379"]`,
		"--endpoints=a:1 --endpoints=b:2,c:3": `"endpoints":["a:1","b:2","c:3"]`,
		"--endpoints-auto-sync-interval=1m":   `"member_sync":`,
		"--discovery-srv=a.test":              `"server_name":"a.test"`,
		"--discovery-srv=a.test --insecure-discovery --discovery-srv-name=b": `"srv":{"domain":"a.test","name":"b"}`,
		"--advertise-client-url=a:1":                                         `"advertise":["a:1"]`,
		"--resolver-prefix=/a --resolver-ttl=5":                              `"advertise_group":"/a"`,
		`--namespace=#"a"`:                                                   `"namespace":"#\"a\""`,
		"--experimental-serializable-ordering":                               `"reads":"mirror"`,
		"--max-send-bytes=1000":                                              `"max_request_size":1000`,
		"--max-send-bytes=2147483647":                                        `"max_request_size":1073741824`,
		"--experimental-enable-grpc-logging":                                 `"logs":`,
		"--debug":                                                            `"level":"DEBUG"`,
		"--auto-tls --tls-min-version=TLS1.3 --metrics-addr=https://127.0.0.1:9090": `"protocol_min":"tls1.3"`,
	} {
		text, _, err := translate(strings.Fields(line)...)
		require.NoError(t, err, line)
		require.Equal(t, string(caddyfile.Format([]byte(text))), text, line)
		config, err := adapt(text)
		require.NoError(t, err, text)
		require.Contains(t, string(config), want, line)
	}
}

func TestGRPCProxysFlagsAreRefusedWithTheReason(t *testing.T) {
	const secure = "--cert-file=a --key-file=b "
	for line, want := range map[string]string{
		"--insecure-skip-tls-verify":                                 "always verifies",
		"--experimental-leasing-prefix=/a":                           "stale values",
		"--trusted-ca-file=a":                                        "--trusted-ca-file would protect nothing",
		"--client-crl-file=a":                                        "--client-crl-file would protect nothing",
		"--tls-min-version=TLS1.3":                                   "--tls-min-version would protect nothing",
		secure + "--client-crl-file=a":                               "give --trusted-ca-file",
		secure + "--tls-min-version=1.3":                             "take TLS1.2 or TLS1.3",
		secure + "--tls-min-version=TLS1.3 --tls-max-version=TLS1.2": "is above",
		secure + "--listen-cipher-suites=TLS_RSA_WITH_RC4_128_SHA":   "too weak",
		"--cert-file=a":                                              "go together",
		"--cert=a":                                                   "go together",
		"--listen-addr=2379":                                         "not host:port",
		"--listen-addr=http://a:2379":                                "not host:port",
		"--metrics-addr=127.0.0.1:9090":                              "not an http or https URL",
		"--metrics-addr=https://a:9090":                              "needs --cert-file",
		"--metrics-addr=http://a:23790":                              "same port",
		"--endpoints=":                                               "is empty",
		"--endpoints=ftp://a":                                        "--endpoints",
		"--discovery-srv-name=a":                                     "needs --discovery-srv",
		"--namespace={env.HOME}":                                     "has a brace",
	} {
		_, _, err := translate(strings.Fields(line)...)
		require.ErrorContains(t, err, want, line)
	}
}

func TestAFlagWithNoEffectIsNoted(t *testing.T) {
	plain, notes, err := translate()
	require.NoError(t, err)
	require.Empty(t, notes)
	text, notes, err := translate("--enable-pprof", "--max-recv-bytes=5")
	require.NoError(t, err)
	require.Equal(t, plain, text)
	require.Len(t, notes, 2)
	require.Contains(t, notes[0], "--enable-pprof has no effect")
}

func FuzzAFlagsValueIsOneTokenOfTheCaddyfile(f *testing.F) {
	for _, seed := range []string{"/app/", "two words", `"`, `a\`, "#", "<<EOF", "import", "a\u00a0b", "}"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		text, _, err := translate("--namespace", value)
		if err != nil || value == "" {
			return
		}
		config, err := adapt(text)
		require.NoError(t, err, text)
		quoted, err := json.Marshal(value)
		require.NoError(t, err)
		require.Contains(t, string(config), `"namespace":`+string(quoted))
	})
}
