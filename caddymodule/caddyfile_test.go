package caddymodule

import (
	"bytes"
	"encoding/json"
	stdflag "flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	_ "github.com/caddyserver/caddy/v2/modules/standard"
	"github.com/stretchr/testify/require"
)

var update = stdflag.Bool("update", false, "rewrite the golden JSON files")

func adapt(text string) ([]byte, error) {
	config, _, err := caddyconfig.GetAdapter("caddyfile").Adapt([]byte(text), map[string]any{"filename": "Caddyfile"})
	return config, err
}

func validate(config []byte) error {
	var parsed caddy.Config
	if err := caddy.StrictUnmarshalJSON(config, &parsed); err != nil {
		return err
	}
	return caddy.Validate(&parsed)
}

func read(t *testing.T, path string) string {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(data)
}

func TestCaddyfilesBecomeTheirGoldenJSON(t *testing.T) {
	t.Setenv("MORE_ENDPOINTS", "a:1,b:2")
	t.Setenv("TOKEN", strings.Repeat("a", 32))
	paths, err := filepath.Glob("testdata/*.caddyfile")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		golden, text := strings.TrimSuffix(path, "caddyfile")+"json", read(t, path)
		for _, saved := range []string{text, strings.ReplaceAll(text, "\n", "\r\n"), "\ufeff" + text} {
			config, err := adapt(saved)
			require.NoError(t, err, path)
			if *update {
				var pretty bytes.Buffer
				require.NoError(t, json.Indent(&pretty, append(config, '\n'), "", "\t"))
				require.NoError(t, os.WriteFile(golden, pretty.Bytes(), 0o600))
			}
			require.JSONEq(t, read(t, golden), string(config), path)
			require.NoError(t, validate(config), path)
		}
	}
}

// The lines of cluster start at line 3, and those of site at line 7.
func caddyfileWith(cluster, site string) string {
	return "{\netcd {\n" + cluster + "\n}\n}\nhttp://:2379 {\n" + site + "\n}\n"
}

func TestAMistakeIsRefusedWithItsLineAndCause(t *testing.T) {
	for _, c := range []struct{ cluster, site, cause, line string }{
		{"endpoints 10.0.0.1:23790x", "", `etcd "default": endpoints: endpoint "10.0.0.1:23790x": the port is not a number`, "3"},
		{"endpoints ,", "", "at least one address", "3"},
		{"endpoint a", "", `unknown option "endpoint"; the options are`, "3"},
		{"endpoints a\nembedded", "", "exactly one of", "2"},
		{"mirror_dir /x", "", "exactly one of", "2"},
		{"embedded /data", "", "options go in a block", "3"},
		{"embedded {\nclient_url a:b\n}", "", "embedded: client_url: ", "4"},
		{"endpoints a\nmember_sync 30", "", "not a duration", "4"},
		{"endpoints a\nmax_lag 5", "", "not a duration", "4"},
		{"endpoints a\nusername u", "", "go together", "2"},
		{"endpoints a\nmirror_dir a\nmirror_dir b", "", "given twice", "5"},
		{"endpoints a {\nb\n}", "", "takes no block", "3"},
		{"embedded", "etcd_proxy {\nreads cache\n}", `"cache" is not mirror or upstream`, "8"},
		{"embedded", "etcd_proxy {\nread_only false\n}", "takes no value", "8"},
		{"embedded", "etcd_proxy {\nmax_watches 1,5\n}", "not a whole number", "8"},
		{"embedded", "etcd_proxy {\nmax_request_size big\n}", "not a size", "8"},
		{"embedded", "etcd_proxy {\nnamespace \"\"\n}", "takes one value", "8"},
		{"embedded", "etcd_proxy {\nadvertise members a:1\n}", "either URLs or", "9"},
		{"embedded", "etcd_proxy {\nadvertise_group edge\n}", "needs advertise", "9"},
		{"embedded", "etcd_proxy {\nlimit\n}", "needs a block", "8"},
		{"embedded", "etcd_proxy {\nlimit {\ncalls 10/s\n}\n}", "not a whole number", "9"},
		{"embedded", "etcd_proxy {\nquota 1GB\n}", "needs a namespace", "9"},
		{"embedded", "etcd_proxy {\naudit reads\n}", `"reads" is not writes or all`, "8"},
		{"embedded", "etcd_proxy {\nstale_reads 1m\n}", `needs "reads mirror"`, "9"},
		{"embedded\nmirror_keep yes", "", "takes no value", "4"},
		{"embedded\nmirror_check 1ms", "", "at least 100ms", "2"},
		{"embedded\nmax_history_size 1GB", "", "needs history", "2"},
		{"srv", "", "takes a domain", "3"},
		{"srv a.test\nendpoints a", "", "exactly one of", "2"},
		{"embedded", "etcd_proxy 10.0.0.1:2379", "unexpected argument", "7"},
	} {
		_, err := adapt(caddyfileWith(c.cluster, c.site))
		require.ErrorContains(t, err, c.cause)
		require.ErrorContains(t, err, "Caddyfile:"+c.line)
	}
}

func TestAMistakeThatOnlyLoadingShowsNamesItsCause(t *testing.T) {
	t.Setenv("BAD", "a:1,b:x")
	for _, c := range []struct{ cluster, site, cause string }{
		{"endpoints {env.BAD}", "", `endpoint "b:x"`},
		{"endpoints {env.UNSET}", "", "env.UNSET"},
		{"embedded", "etcd_proxy {\nnamespace {env.UNSET}\n}", "namespace: "},
		{"embedded", "etcd_proxy {\nlimit alice {\ncalls 1\n}\n}", `"alice" is not a client; write user:`},
		{"embedded", "etcd_proxy {\nlimit calls 100\n}", `"calls" is not a client`},
		{"embedded", "etcd_proxy {\nlimit user:a, user:b\n}", "spaces only"},
		{"embedded", "etcd_proxy {\nlimit ip:10.0.0.1:2379\n}", "without a port"},
		{"embedded", "etcd_proxy {\nlimit user:a\nlimit user:a\n}", "given twice"},
		{"embedded", "etcd_proxy {\nlimit {\ncalls 1\n}\nlimit {\nwrites 1\n}\n}", "only one block"},
		{"embedded\nmirror_prefix {env.UNSET}", "", "mirror_prefix: "},
		{"embedded\nmirror_prefix /a/\nleases strict", "", `leases strict needs the keys under "/_etcd/leases/", which are not all within the mirror_prefix "/a/"`},
		{"endpoints a\nmirror_prefix /a/\nstandby {\nname n\nclient_url a:1\npeer_url a:2\n}", "", "standby does not go with mirror_prefix"},
		{"embedded\nmirror_prefix /a/", "etcd_discovery", "etcd_discovery needs the keys"},
		{"embedded\nmirror_prefix /a/", "etcd_watch /a", "etcd_watch needs the keys"},
		{"embedded\nmirror_prefix /a/b", "reverse_proxy {\ndynamic etcd_registry /a/{host}\n}", "etcd_registry needs the keys"},
		{"embedded\nmirror_prefix /a/", "etcd_proxy {\nadvertise a:1\nadvertise_group g\n}", "advertise_group needs the keys"},
		{"embedded\nmirror_prefix /a/", "etcd_proxy {\nnamespace /b/\n}", "namespace needs the keys"},
		{"embedded\nmirror_prefix /a/b/", "etcd_proxy {\nnamespace /a/\nquota 1MB\n}", "quota needs the keys"},
		{"srv _etcd-client._tcp.a.test", "", "without the service's labels"},
		{"srv a.test {\nresolvers dns.test\n}", "", "not an IP address"},
		{"discover http://127.0.0.1:8087", "", "it takes a token and"},
		{"discover http://127.0.0.1:8087/ 0123abcd", "", "it takes a token and"},
		{"embedded", "etcd_proxy {\ncluster other\n}", `no etcd cluster named "other"`},
	} {
		config, err := adapt(caddyfileWith(c.cluster, c.site))
		require.NoError(t, err)
		require.ErrorContains(t, validate(config), c.cause)
	}
	require.Empty(t, runningClusters(), "a config that failed left a cluster behind")
}

func TestAPasswordWithSpacesIsNotRepeatedInTheError(t *testing.T) {
	_, err := adapt(caddyfileWith("endpoints a\nusername u\npassword open sesame", ""))
	require.ErrorContains(t, err, "put quotes")
	require.NotContains(t, err.Error(), "sesame")
}

func TestJSONTakesTheCaddyfilesSpellings(t *testing.T) {
	var p Proxy
	require.NoError(t, json.Unmarshal([]byte(`{"max_request_size":"2MB"}`), &p))
	require.EqualValues(t, 2_000_000, p.MaxRequestSize)
	var c Cluster
	require.NoError(t, json.Unmarshal([]byte(`{"member_sync":"1m"}`), &c))
	require.EqualValues(t, 60e9, c.MemberSync)
}

func FuzzCaddyfile(f *testing.F) {
	f.Add("endpoints a, b\ntls {\nca x\n}", "etcd_proxy {\nmax_watches 1_000\n}")
	f.Add("embedded {\n}", "etcd_proxy")
	f.Fuzz(func(t *testing.T, cluster, site string) {
		text := caddyfileWith(cluster, site)
		if strings.Contains(text, "import") {
			return // That would read files.
		}
		if config, err := adapt(text); err == nil {
			require.True(t, json.Valid(config))
		}
	})
}
