package dropin

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func startGRPCProxy(t *testing.T, flags ...string) *rig.Process {
	return rig.Start(t, "caddy", ownHome(t), append([]string{rig.Binary(t, "caddy"), "etcd", "grpc-proxy", "start"}, flags...)...)
}

// firstBlock returns the first block of a language in the manual's page on migrating.
func firstBlock(t *testing.T, language string) string {
	block := regexp.MustCompile("(?s)```" + language + "\n(.*?)\n```").FindStringSubmatch(manual(t, "migrating.md"))
	require.NotNil(t, block, language)
	return block[1]
}

func TestTheManualShowsWhatItsCommandLinePrints(t *testing.T) {
	t.Parallel()
	args := strings.Fields(strings.ReplaceAll(firstBlock(t, "sh"), "\\\n", ""))
	require.Equal(t, firstBlock(t, "caddyfile")+"\n", run(t, "caddy", append(args, "--print-caddyfile")...))
}

func TestTheManualsCommandLineRunsAsEtcdsDoes(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(line string) string{
		"etcd":        func(line string) string { return "exec " + line },
		"caddy etcd":  func(line string) string { return "exec caddy " + line },
		"a Caddyfile": func(line string) string { return "caddy " + line + " --print-caddyfile >Caddyfile && exec caddy run" },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ca, dir, addr, metrics := rig.NewAuthority(t), t.TempDir(), rig.Addr(t), rig.Addr(t)
			etcd, own := startSecureEtcd(t, ca), ca.Issue("") // etcd's proxy refuses a certificate with a name.
			for link, target := range map[string]string{
				"etcd-ca.pem": ca.File, "proxy.pem": own.Cert, "proxy-key.pem": own.Key, "etcd": rig.Binary(t, "etcd"), "caddy": rig.Binary(t, "caddy"),
			} {
				require.NoError(t, os.Symlink(target, filepath.Join(dir, link)))
			}
			line := strings.NewReplacer("10.0.0.1:2379", etcd.Addr, "10.0.0.2:2379", rig.Addr(t), "127.0.0.1:23790", addr, "127.0.0.1:9090", metrics).
				Replace(firstBlock(t, "sh"))
			require.NotContains(t, line, "10.0.")
			rig.Start(t, name, append(ownHome(t), "PATH="+dir), "/bin/sh", "-c", `cd "$PATH" && `+start(line))

			for _, page := range []string{addr + "/health", addr + "/proxy/health", metrics + "/health"} {
				awaitPage(t, "http://"+page, nil, http.StatusOK, `"health":"true"`)
			}
			awaitPage(t, "http://"+metrics+"/proxy/metrics", nil, http.StatusOK, "go_goroutines")
			status, _ := get("http://"+metrics+"/v3/kv/range", nil)
			require.Equal(t, http.StatusNotFound, status, "the port for metrics has no keys")

			client := rig.Client(t, addr)
			watch := client.Watch(rig.Bounded(t), "greeting", clientv3.WithCreatedNotify())
			require.True(t, (<-watch).Created)
			rig.Put(t, client, "greeting", "hello")
			require.Equal(t, "hello", valueOf(t, etcd.Client(), "/app/greeting"))
			require.Equal(t, "greeting", string((<-watch).Events[0].Kv.Key))
			_, err := client.Put(rig.Bounded(t), "large", strings.Repeat("v", 1600<<10))
			require.ErrorContains(t, err, "larger than max")
		})
	}
}

func TestEveryFlagOfEtcdsIsKnownWithItsTypeAndDefault(t *testing.T) {
	t.Parallel()
	flagLine := regexp.MustCompile(`(?m)^ +(?:-\w, )?(--[\w-]+)( \w+)? .*?( \(default [^(]*\))?$`)
	flagsOf := func(program string, args ...string) map[string]string {
		flags := map[string]string{}
		for _, found := range flagLine.FindAllStringSubmatch(run(t, program, append(args, "grpc-proxy", "start", "--help")...), -1) {
			flags[found[1]] = found[2] + found[3]
		}
		delete(flags, "--help")
		delete(flags, "--print-caddyfile")
		return flags
	}
	want := flagsOf("etcd")
	require.Greater(t, len(want), 30)
	require.Equal(t, want, flagsOf("caddy", "etcd"))
	for flag := range want {
		require.Contains(t, manual(t, "migrating.md"), "`"+flag+"`")
	}
}

func TestTheFlagsOfTLSAreKept(t *testing.T) {
	etcd, ca, addr := newCluster(t, 1).Members[0], rig.NewAuthority(t), rig.Addr(t)
	server, alice, bob := ca.Issue("proxy"), ca.Issue("alice"), ca.Issue("bob")
	list := filepath.Join(t.TempDir(), "a list.crl")
	replaceFile(t, list, ca.Revoke(bob))
	const suite = tls.TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384
	proxy := startGRPCProxy(t, "--endpoints", etcd.Addr, "--listen-addr", addr, "--cert-file", server.Cert, "--key-file", server.Key,
		"--trusted-ca-file", ca.File, "--client-crl-file", list, "--tls-max-version=TLS1.2", "--listen-cipher-suites="+tls.CipherSuiteName(suite),
		"--grpc-keepalive-min-time=1s")
	awaitPage(t, "https://"+addr+"/health", ca.Trusting(alice), http.StatusOK, "true")
	rig.Put(t, rig.ClientWith(t, clientv3.Config{Endpoints: []string{addr}, TLS: ca.Trusting(alice)}), "a", "1")
	require.Contains(t, proxy.Log(), "note: --grpc-keepalive-min-time has no effect")
	require.Contains(t, proxy.Log(), "admin endpoint disabled")

	newer, otherSuite := ca.Trusting(alice), ca.Trusting(alice)
	newer.MinVersion, otherSuite.CipherSuites = tls.VersionTLS13, []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256}
	for name, config := range map[string]*tls.Config{
		"no certificate": ca.Trusting(), "revoked": ca.Trusting(bob), "another authority": ca.Trusting(rig.NewAuthority(t).Issue("alice")),
		"TLS 1.3": newer, "another suite": otherSuite,
	} {
		status, _ := get("https://"+addr+"/health", config)
		require.Zero(t, status, name)
	}
}

func TestAutoTLSServesACertificateThatClientsCanTrust(t *testing.T) {
	etcd, dir, addr := newCluster(t, 1).Members[0], t.TempDir(), rig.Addr(t)
	startGRPCProxy(t, "--endpoints", etcd.Addr, "--listen-addr", addr, "--auto-tls", "--data-dir", dir)
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	rig.Eventually(t, "the authority to be written", func() bool {
		root, _ := os.ReadFile(filepath.Join(dir, "pki/authorities/local/root.crt"))
		return config.RootCAs.AppendCertsFromPEM(root)
	})
	awaitPage(t, "https://"+addr+"/health", config, http.StatusOK, "true")
	rig.Put(t, rig.ClientWith(t, clientv3.Config{Endpoints: []string{addr}, TLS: config}), "a", "1")
	require.DirExists(t, filepath.Join(dir, "mirror"))
}

func TestProxiesWithAResolverPrefixAndAPasswordListEachOther(t *testing.T) {
	etcd := newCluster(t, 1).Members[0]
	rig.EnableAuth(t, etcd.Client(), "two words")
	addrs := []string{rig.Addr(t), rig.Addr(t)}
	for _, addr := range addrs {
		proxy := rig.Start(t, "caddy", append(ownHome(t), "CADDY_ETCD_USERNAME=root", "CADDY_ETCD_PASSWORD=two words"),
			rig.Binary(t, "caddy"), "etcd", "grpc-proxy", "start", "--endpoints", etcd.Addr, "--listen-addr", addr, "--advertise-client-url", addr,
			"--resolver-prefix=___grpc_proxy_endpoint", "--resolver-ttl=60", "--debug")
		awaitPage(t, "http://"+addr+"/health", nil, http.StatusOK, "true")
		require.NotContains(t, proxy.Log(), "two words")
	}
	rig.Eventually(t, "the first proxy to list the second", func() bool {
		return strings.Contains(run(t, "etcdctl", "--endpoints", addrs[0], "--user=root:two words", "member", "list"), addrs[1])
	})
}

func TestAFlagThatCannotBeKeptStopsTheStart(t *testing.T) {
	t.Parallel()
	out, err := try(t, "caddy", "etcd", "grpc-proxy", "start", "--endpoints", rig.Addr(t), "--listen-addr", rig.Addr(t), "--insecure-skip-tls-verify")
	require.EqualError(t, err, "exit status 1")
	require.Contains(t, out, "give its authority with --cacert")
}
