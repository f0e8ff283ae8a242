package access

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// uncheckedMetadata is sent as it is, where gRPC's client would refuse the same in a context.
type uncheckedMetadata map[string]string

func (m uncheckedMetadata) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return m, nil
}

func (uncheckedMetadata) RequireTransportSecurity() bool { return false }

// jsonVerdict is the status of a JSON call, and the first line of its reply if that is a refusal.
func jsonVerdict(t *testing.T, client *http.Client, url, body string, header http.Header) string {
	t.Helper()
	req, err := http.NewRequestWithContext(rig.Bounded(t), http.MethodPost, url, strings.NewReader(body))
	require.NoError(t, err)
	req.Header, req.Close = header, true
	resp, err := client.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	line, _ := bufio.NewReader(resp.Body).ReadString('\n') // A unary reply has no newline.
	if _, reason, refused := strings.Cut(line, `"cancel_reason"`); refused {
		line = reason
	} else if resp.StatusCode == http.StatusOK && !strings.Contains(line, `"error"`) {
		line = allowed
	}
	// etcd's gateway passes Authorization on under two names, and may blame either.
	line = strings.ReplaceAll(line, "grpcgateway-", "")
	// protojson varies its spaces from build to build.
	return fmt.Sprint(resp.StatusCode, " ", strings.ReplaceAll(line, " ", ""))
}

func TestOddTokensGetEtcdsOwnAnswers(t *testing.T) {
	t.Parallel()
	for kind, flags := range tokenKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			etcd := rig.StartQuickEtcd(t, flags(t, 600)...)
			lease := grant(t, etcd.Client())
			addUser(t, etcd.Client(), "alice", rig.ReadWrite("a"))
			addUser(t, etcd.Client(), "bob")
			rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
			options := rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: credential("mirror")}
			mirror := options.AddSite(t, "reads mirror\naudit all")
			proxies := []string{rig.StartProxy(t, options).Addr, mirror}
			// The first handler gives out tokens as they are, and the audited one then knows whose they are.
			plain := rig.Conn(t, proxies[0])
			good, weak := login(t, plain, "alice"), login(t, plain, "bob")

			lists := [][]string{
				{good}, {""}, {"Bearer "}, {"Bearer"}, {"Bearer " + good}, {"bearer " + good}, {"Bearer Bearer " + good},
				{"junk"}, {"a.b.c"}, {"junk.1"}, {"."}, {good[1:]}, {good + "," + good}, {good + " x"}, {strings.Repeat("x", 4000)},
				{good, good}, {good, weak}, {weak, good}, {"", good}, {good, ""}, {"junk", good},
			}
			// Each case has the values of the field that etcd prefers, and those of the other.
			cases := [][2][]string{
				{}, {{""}, {good}}, {{good}, {""}}, {{"junk"}, {good}}, {{weak}, {good}}, {{good}, {weak}}, {{"Basic " + good}, {good}},
			}
			for _, values := range lists {
				cases = append(cases, [2][]string{values, nil}, [2][]string{nil, values})
			}

			t.Run("gRPC", func(t *testing.T) {
				t.Parallel()
				compare := func(md metadata.MD, opts ...grpc.DialOption) {
					ctx := metadata.NewOutgoingContext(rig.Bounded(t), md)
					want := verdictsOnEachKindOfCall(ctx, rig.Conn(t, etcd.Addr, opts...), "a", lease)
					for _, addr := range proxies {
						assert.Equal(t, want, verdictsOnEachKindOfCall(ctx, rig.Conn(t, addr, opts...), "a", lease), "%.200q", md)
					}
				}
				for _, c := range cases {
					compare(metadata.MD{"token": c[0], "authorization": c[1]})
				}
				for _, token := range []string{"é", good + "é", good + "\tx"} {
					compare(nil, grpc.WithPerRPCCredentials(uncheckedMetadata{"token": token}))
					compare(nil, grpc.WithPerRPCCredentials(uncheckedMetadata{"authorization": token}))
				}
			})

			t.Run("JSON", func(t *testing.T) {
				t.Parallel()
				client := httpClient(t)
				headers := []http.Header{
					{"Token": {good}}, {"Grpc-Metadata-Authorization": {good}}, {"Grpc-Metadata-Authorization": {""}},
					{"Grpc-Metadata-Token": {"é"}}, {"Authorization": {"é"}},
				}
				for _, c := range cases {
					headers = append(headers, http.Header{"Grpc-Metadata-Token": c[0], "Authorization": c[1]})
				}
				for path, body := range map[string]string{
					"/v3/kv/range":        `{"key":"YQ=="}`,
					"/v3/kv/put":          `{"key":"YQ=="}`,
					"/v3/watch":           `{"create_request":{"key":"YQ=="}}`,
					"/v3/lease/keepalive": fmt.Sprintf(`{"ID":"%d"}`, lease),
					"/v3/lock/lock":       fmt.Sprintf(`{"name":"YQ==","lease":"%d"}`, lease),
					"/v3/auth/user/list":  `{}`,
				} {
					for _, header := range headers {
						want := jsonVerdict(t, client, "http://"+etcd.Addr+path, body, header)
						for _, addr := range proxies {
							assert.Equal(t, want, jsonVerdict(t, client, "http://"+addr+path, body, header), "%s with %.200q", path, header)
						}
					}
				}
			})
		})
	}
}

func TestAnEmptyTokenIsNotReplacedByAnIdentity(t *testing.T) {
	t.Parallel()
	n := startTenancy(t, identityKinds["password"])
	lease := grant(t, n.root)
	direct := secureConn(t, n.etcd.Addr, n.inner.Trusting(n.inner.Issue("tenant-a")))
	for _, field := range []string{"token", "authorization"} {
		ctx := metadata.AppendToOutgoingContext(rig.Bounded(t), field, "")
		want := verdictsOnEachKindOfCall(ctx, direct, "tenant-a/key", lease)
		require.Equal(t, invalidToken, want["Range"])
		require.Equal(t, want, verdictsOnEachKindOfCall(ctx, n.conn("tenant-a"), "tenant-a/key", lease))
	}
}
