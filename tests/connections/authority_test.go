package connections

import (
	"bytes"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// An answer is what a request for the member list got.
type answer struct {
	status, site string
	// url is the first member's, if the call succeeded.
	url string
}

// listMembers sends any authority, which gRPC clients of today would not. It uses TLS unless
// config is nil.
func listMembers(t *testing.T, addr string, config *tls.Config, authority, contentType string) (a answer) {
	t.Helper()
	nc, err := net.Dial("tcp", addr)
	require.NoError(t, err)
	defer nc.Close()
	require.NoError(t, nc.SetDeadline(time.Now().Add(patience)))
	scheme := "http"
	if config != nil {
		nc, scheme = tls.Client(nc, config), "https"
	}
	var block bytes.Buffer
	encoder, framer := hpack.NewEncoder(&block), http2.NewFramer(nc, nc)
	framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	for _, f := range [][2]string{
		{":method", "POST"}, {":scheme", scheme}, {":path", pb.Cluster_MemberList_FullMethodName}, {":authority", authority},
		{"content-type", contentType}, {"te", "trailers"},
	} {
		require.NoError(t, encoder.WriteField(hpack.HeaderField{Name: f[0], Value: f[1]}))
	}
	_, err = io.WriteString(nc, http2.ClientPreface)
	require.NoError(t, err)
	require.NoError(t, framer.WriteSettings())
	require.NoError(t, framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: block.Bytes(), EndHeaders: true}))
	require.NoError(t, framer.WriteData(1, true, binary.BigEndian.AppendUint32([]byte{0}, 0)))

	var body []byte
	for ended := false; !ended; {
		frame, err := framer.ReadFrame()
		require.NoError(t, err)
		switch f := frame.(type) {
		case *http2.MetaHeadersFrame:
			for _, field := range f.Fields {
				switch field.Name {
				case ":status":
					a.status = field.Value
				case "site":
					a.site = field.Value
				}
			}
			ended = f.StreamEnded()
		case *http2.DataFrame:
			body, ended = append(body, f.Data()...), f.StreamEnded()
		case *http2.RSTStreamFrame:
			return answer{status: "reset"}
		}
	}
	if len(body) > 5 {
		var list pb.MemberListResponse
		require.NoError(t, proto.Unmarshal(body[5:], &list))
		a.url = list.Members[0].ClientURLs[0]
	}
	return a
}

func TestEveryAuthorityThatEtcdTakesIsServed(t *testing.T) {
	t.Parallel()
	proxy := proxied(t, rig.ProxyOptions{})
	for authority, told := range map[string]string{
		"etcd.example:2379":                     "etcd.example:2379",
		"[::1]:2379":                            "[::1]:2379",
		"#initially=[10.0.0.1:2379]":            "10.0.0.1:2379",
		"#initially=[http://etcd.example:2379]": "etcd.example:2379",
		"#initially=[[::1]:2379]":               "[::1]:2379",
		"etcd-endpoints://0xc000123456/#initially=[10.0.0.1:2379]": "10.0.0.1:2379",
		"http://10.0.0.1:2379":                     "10.0.0.1:2379",
		"#initially=[10.0.0.1:2379;10.0.0.2:2379]": proxy.Addr,
		"10.0.0.1:2379,10.0.0.2:2379":              proxy.Addr,
		"#initially=[]":                            proxy.Addr,
		"/run/etcd.sock":                           proxy.Addr,
		"%2Frun%2Fetcd.sock":                       proxy.Addr,
		"user:secret@etcd.example:2379":            proxy.Addr,
		"a b":                                      proxy.Addr,
		"ü":                                        proxy.Addr,
		"...":                                      proxy.Addr,
		"":                                         proxy.Addr,
	} {
		require.NotEmpty(t, listMembers(t, proxy.Options.Endpoints[0], nil, authority, "application/grpc").url, "etcd, given %q", authority)
		require.Equal(t, answer{status: "200", url: "http://" + told}, listMembers(t, proxy.Addr, nil, authority, "application/grpc"), authority)
	}
	require.Equal(t, "400", listMembers(t, proxy.Addr, nil, "#initially=[10.0.0.1:2379]", "text/plain").status, "only gRPC is let off")
}

func TestAnOddAuthorityReachesOnlyTheSiteThatWasGreeted(t *testing.T) {
	t.Parallel()
	plain, secure := rig.Addr(t), rig.Addr(t)
	cert, key, _ := rig.SelfSigned(t, "clients")
	site := func(scheme, name, addr, more string) string {
		port := rig.Port(addr)
		return fmt.Sprintf("%s://%s.test:%s {\nheader Site %[2]s\n%[4]s\netcd_proxy\n}\n", scheme, name, port, more)
	}
	proxied(t, rig.ProxyOptions{Sites: site("http", "a", plain, "") + site("http", "b", plain, "") + site("https", "public", secure, "") +
		site("https", "private", secure, "tls internal {\nclient_auth {\ntrust_pool file "+cert+"\n}\n}")})

	require.Equal(t, "b", listMembers(t, plain, nil, "#initially=[b.test:2379]", "application/grpc").site)
	require.Empty(t, listMembers(t, plain, nil, "#initially=[a.test:2379;b.test:2379]", "application/grpc").site)

	greeting := func(name string, certs ...tls.Certificate) *tls.Config {
		config := &tls.Config{ServerName: name, NextProtos: []string{"h2"}, Certificates: certs, InsecureSkipVerify: true}
		rig.Eventually(t, "a certificate for "+name, func() bool {
			nc, err := tls.Dial("tcp", secure, config)
			return err == nil && nc.Close() == nil
		})
		return config
	}
	port := rig.Port(secure)
	public := greeting("public.test")
	require.Equal(t, answer{"200", "public", "https://public.test:" + port}, listMembers(t, secure, public, "#initially=[private.test:2379]", "application/grpc"))
	require.Equal(t, answer{"200", "public", "https://public.test:443"}, listMembers(t, secure, public, "#initially=[public.test:443]", "application/grpc"))
	require.Equal(t, "421", listMembers(t, secure, public, "private.test", "application/grpc").status)

	pair, err := tls.LoadX509KeyPair(cert, key)
	require.NoError(t, err)
	require.Equal(t, "private", listMembers(t, secure, greeting("private.test", pair), "#initially=[a;b]", "application/grpc").site)
}
