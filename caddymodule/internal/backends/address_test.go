package backends

import (
	"net"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// registrations maps a value to its addresses, or to "" if it is bad.
var registrations = map[string]string{
	"10.0.0.1:80":                 "10.0.0.1:80",
	" web-1.internal:8080\n":      "web-1.internal:8080",
	"[::1]:80":                    "[::1]:80",
	"[fe80::1%eth0]:80":           "[fe80::1%eth0]:80",
	"http://web":                  "web:80",
	"HTTPS://[::1]/":              "tls:[::1]:443",
	"h2c://user:secret@web:81/x?": "web:81",

	`{"Op":0,"Addr":"web:80","Metadata":{"zone":"a"}}`: "web:80",
	`{"addr":"http://web:81"}`:                         "web:81",
	`{"Addr":"web:80","port":"80","nodes":3}`:          "web:80",

	// Kratos
	`{"id":"a","name":"shop","endpoints":["http://127.0.0.1:9000"]}`:                    "127.0.0.1:9000",
	`{"endpoints":["grpc://web:9000?isSecure=false","http://web:8000?isSecure=false"]}`: "web:8000",
	`{"endpoints":["grpc://web:9000"]}`:                                                 "web:9000",
	`{"endpoints":["grpcs://web:9000"]}`:                                                "tls:web:9000",
	`{"endpoints":["http://web:8000?isSecure=true"]}`:                                   "tls:web:8000",
	`{"endpoints":["http://web:8000","https://web:8443"]}`:                              "web:8000 tls:web:8443",
	`{"endpoints":["kafka://web:9000"]}`:                                                "",
	// go-micro
	`{"name":"shop","nodes":[{"id":"shop-a","address":"127.0.0.1:9000"}]}`:                       "127.0.0.1:9000",
	`{"endpoints":[{"name":"Shop.Buy"}],"nodes":[{"address":"a:1"},{"address":"::1","port":2}]}`: "a:1 [::1]:2",
	`{"name":"shop","nodes":[]}`: "",
	// Kitex
	`{"network":"tcp","address":"127.0.0.1:9000","weight":10}`: "127.0.0.1:9000",
	`{"network":"udp","address":"127.0.0.1:9000"}`:             "",
	// SkyDNS
	`{"host":"127.0.0.1","port":9000,"ttl":30}`: "127.0.0.1:9000",
	`{"host":"fd00::5","port":80}`:              "[fd00::5]:80",
	`{"host":"127.0.0.1","ttl":30}`:             "",
	`{"host":"{env.HOST}","port":80}`:           "",

	`{"Op":1,"Addr":"web:80"}`: "",
	`{"Addr":7}`:               "",
	"":                         "",
	"web":                      "",
	":80":                      "",
	"web:0":                    "",
	"web:80-90":                "",
	"web:65536":                "",
	"a:1 b:2":                  "",
	"secret@web:80":            "",
	"ftp://web":                "",
	"http://":                  "",
	"unix//run/web.sock":       "",
	"unix/web:80":              "",
	"udp/web:80":               "",
	"{env.HOST}:80":            "",
	"[::1%{env.HOST}]:80":      "",
	"[::1%a\nb]:80":            "",
}

func TestAValueIsTCPAddressesOrIsBad(t *testing.T) {
	for value, want := range registrations {
		addresses, err := parseAddresses([]byte(value))
		var got []string
		for _, a := range addresses {
			if a.needsTLS {
				a.hostPort = "tls:" + a.hostPort
			}
			got = append(got, a.hostPort)
		}
		require.Equal(t, want, strings.Join(got, " "), value)
		require.Equal(t, want == "", err != nil, value)
	}
	_, err := parseAddresses([]byte("web:80" + strings.Repeat(" ", maxValue)))
	require.Error(t, err)
	_, err = parseAddresses([]byte(strings.Repeat("w", maxHost+1) + ":80"))
	require.Error(t, err)
}

func FuzzAnAddressMeansNothingElseToCaddy(f *testing.F) {
	for value := range registrations {
		f.Add([]byte(value))
	}
	f.Fuzz(func(t *testing.T, value []byte) {
		addresses, err := parseAddresses(value)
		if err != nil {
			require.Contains(t, []error{errForm, errSize}, err, "an error must not repeat the value")
			return
		}
		for _, a := range addresses {
			address := a.hostPort
			require.False(t, strings.ContainsAny(address, "{}/\\@ \r\n\x00"), address)
			host, port, err := net.SplitHostPort(address)
			require.NoError(t, err)
			require.NotEmpty(t, host)
			n, err := strconv.ParseUint(port, 10, 16)
			require.NoError(t, err)
			require.NotZero(t, n)
			again, err := parseAddress(address)
			require.NoError(t, err)
			require.Equal(t, address, again)
		}
	})
}
