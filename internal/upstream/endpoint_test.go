package upstream

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEndpointsAreAcceptedAsPeopleTypeThem(t *testing.T) {
	for typed, want := range map[string]string{
		"10.0.0.1:2379":          "http://10.0.0.1:2379",
		"etcd-0.etcd_svc":        "http://etcd-0.etcd_svc:2379",
		"HTTPS://etcd.internal/": "https://etcd.internal:2379",
		"http://a:4001//":        "http://a:4001",
		":2379":                  "http://localhost:2379",
		"[::1]:12379":            "http://[::1]:12379",
		"[::1]":                  "http://[::1]:2379",
		"fe80::1%eth0":           "http://[fe80::1%eth0]:2379",
		"unix:///run/etcd.sock":  "unix:///run/etcd.sock",
		"unix//run/etcd.sock":    "unix:///run/etcd.sock",
		"unixs:etcd.sock":        "unixs://etcd.sock",
		"unix-host:1":            "http://unix-host:1",
	} {
		e, err := ParseEndpoint(typed, false)
		require.NoError(t, err, typed)
		require.Equal(t, want, e.String())
	}
}

func TestOnlyEndpointsWithoutASchemeTakeTheDefault(t *testing.T) {
	endpoints, err := ParseEndpoints([]string{"a, http://b,\r\n", "https://c"}, true)
	require.NoError(t, err)
	require.Equal(t, []Endpoint{{"tcp", "a:2379", true}, {"tcp", "b:2379", false}, {"tcp", "c:2379", true}}, endpoints)
}

func TestABadEndpointIsRefusedWithItsCause(t *testing.T) {
	for typed, cause := range map[string]string{
		"10.0.0.1:23790x": "the port is not a number",
		"a:70000":         "between 1 and 65535",
		"2379":            "no host",
		"grpc://a":        `the scheme "grpc"`,
		"http://a/v3":     "it has a path",
		"a:1;b:2":         "neither a name nor an IP address",
		"http://":         "neither a name nor an IP address",
		"unix://":         "no path",
	} {
		_, err := ParseEndpoint(typed, false)
		require.ErrorContains(t, err, cause, typed)
	}
}

func TestAPasswordInAnEndpointIsNotRepeated(t *testing.T) {
	_, err := ParseEndpoint("https://root:hunter2@a:2379", false)
	require.ErrorContains(t, err, "username and password")
	require.NotContains(t, err.Error(), "hunter2")
}

func FuzzEndpoint(f *testing.F) {
	for _, seed := range []string{"a:1", "https://[::1]:2/", "unix//x", "fe80::1%e"} {
		f.Add(seed, false)
	}
	f.Fuzz(func(t *testing.T, typed string, secure bool) {
		if e, err := ParseEndpoint(typed, secure); err == nil {
			again, err := ParseEndpoint(e.String(), !secure)
			require.NoError(t, err)
			require.Equal(t, e, again)
		}
	})
}
