package connections

import (
	"bytes"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/textproto"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// backend is behind reverse_proxy. It speaks HTTP/1.1, and mostly tells what it was sent.
func backend() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/proxy/echo", func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		_, _ = fmt.Fprintln(w, r.Method, r.Host, r.RequestURI, r.ContentLength, r.TransferEncoding, r.Header, r.Trailer, sha256.Sum256(body), err)
	})
	mux.HandleFunc("/proxy/status/{code}", func(w http.ResponseWriter, r *http.Request) {
		code, _ := strconv.Atoi(r.PathValue("code"))
		w.Header()["Set-Cookie"] = []string{"a=1", "b=2"}
		w.WriteHeader(code)
	})
	mux.HandleFunc("/proxy/hints", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Link", "</style.css>; rel=preload")
		w.WriteHeader(http.StatusEarlyHints)
		_, _ = io.WriteString(w, "after the hints")
	})
	mux.HandleFunc("/proxy/trailers", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Trailer", "Announced")
		_, _ = io.WriteString(w, r.URL.RawQuery)
		w.(http.Flusher).Flush()
		w.Header().Set("Announced", "1")
		w.Header().Set(http.TrailerPrefix+"Unannounced", "2")
	})
	mux.HandleFunc("/proxy/stream", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		for i := range 100 {
			_, _ = fmt.Fprintf(w, "data: %s\n\n", strings.Repeat("x", i*i))
			w.(http.Flusher).Flush()
		}
	})
	mux.HandleFunc("/proxy/large-header", func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Large", strings.Repeat("~", 50_000)) })
	return mux
}

const ordinarySite = `
	encode zstd gzip
	root * %s
	reverse_proxy /proxy/* %s
	reverse_proxy /down 127.0.0.1:%s
	respond /text "plain text"
	respond /closing "last" {
		close
	}
	respond /empty 204
	respond /facts "{http.request.proto} {http.request.scheme} {http.request.hostport} {http.request.tls.version} {http.request.tls.proto} {http.request.cookie.b} {http.request.remote.host} {http.request.local.host}"
	redir /moved /text 301
	abort /abort
	error /error 418
	handle /sniffed {
		header >-Content-Type
		respond "<html>a page</html>"
	}
	handle /limited {
		request_body {
			max_size 1000
		}
		respond "{http.request.body}"
	}
	file_server browse
`

// An ordinaryRequest is sent to both servers.
type ordinaryRequest struct {
	method, path string
	header       http.Header
	// body is a size. It is not declared if chunked is set.
	body    int
	chunked bool
	trailer http.Header
}

// An observation is all that a client can see of a response.
type observation struct {
	Failed          bool
	Interim         []string
	Status          int
	Length          int64
	Header, Trailer http.Header
	Body            string
}

func (r ordinaryRequest) send(t *testing.T, client *http.Client, url string) (o observation) {
	var body io.Reader
	if r.body > 0 {
		body = bytes.NewReader(bytes.Repeat([]byte("b"), r.body))
	}
	if r.chunked {
		body = io.MultiReader(body)
	}
	ctx := httptrace.WithClientTrace(rig.Bounded(t), &httptrace.ClientTrace{Got1xxResponse: func(code int, header textproto.MIMEHeader) error {
		// Whether the server's own 100 or the backend's comes first is a race on both.
		if code != http.StatusContinue {
			o.Interim = append(o.Interim, fmt.Sprint(code, header["Link"]))
		}
		return nil
	}})
	req, err := http.NewRequestWithContext(ctx, r.method, url+r.path, body)
	require.NoError(t, err)
	req.Host, req.Header, req.Trailer = "site.test", r.header.Clone(), r.trailer.Clone()
	if req.Header == nil {
		req.Header = http.Header{}
	}
	resp, err := client.Do(req)
	if err != nil {
		return observation{Failed: true}
	}
	defer resp.Body.Close()
	content, err := io.ReadAll(resp.Body)
	if o.Body = string(content); len(content) > 2000 {
		o.Body = fmt.Sprint(len(content), sha256.Sum256(content))
	}
	// These hold the time and the port.
	for _, name := range []string{"Date", "Alt-Svc"} {
		resp.Header[name] = []string{strconv.Itoa(len(resp.Header[name]))}
	}
	o.Failed, o.Status, o.Length, o.Header, o.Trailer = err != nil, resp.StatusCode, resp.ContentLength, resp.Header, resp.Trailer
	return o
}

func ordinaryRequests() (all []ordinaryRequest) {
	paths := []string{
		"/empty.txt", "/small.txt", "/4096.txt", "/4097.txt", "/large.txt", "/noise", "/page", "/missing", "/folder", "/small.txt?a=%20&b", "/a/../small.txt",
		"/text", "/closing", "/empty", "/facts", "/moved", "/abort", "/error", "/sniffed", "/down",
		"/proxy/echo?a=1&a=2", "/proxy/hints", "/proxy/trailers", "/proxy/trailers?body", "/proxy/large-header",
		"/proxy/status/200", "/proxy/status/204", "/proxy/status/304", "/proxy/status/503",
	}
	for _, path := range paths {
		for _, method := range []string{http.MethodGet, http.MethodHead, http.MethodDelete} {
			for _, header := range []http.Header{
				nil, {"Accept-Encoding": {"gzip"}}, {"Accept-Encoding": {"zstd"}}, {"Range": {"bytes=3-5000"}}, {"If-None-Match": {"*"}},
				{"Cookie": {"a=1; b=2", "c=3"}, "Repeated": {"1", "", "2"}, "Te": {"trailers"}},
			} {
				all = append(all, ordinaryRequest{method: method, path: path, header: header})
			}
		}
	}
	for _, size := range []int{1, 1000, 100_000, 3_000_000} {
		for _, path := range []string{"/proxy/echo", "/limited", "/text"} {
			all = append(all,
				ordinaryRequest{method: http.MethodPost, path: path, body: size},
				ordinaryRequest{method: http.MethodPut, path: path, body: size, header: http.Header{"Expect": {"100-continue"}}},
				ordinaryRequest{method: http.MethodPost, path: path, body: size, chunked: true, trailer: http.Header{"Sum": {"1", "2"}}})
		}
	}
	return append(all,
		ordinaryRequest{method: http.MethodGet, path: "/proxy/stream"},
		ordinaryRequest{method: http.MethodGet, path: "/proxy/echo", header: http.Header{"Large": {strings.Repeat("~", 15_000)}}},
		ordinaryRequest{method: http.MethodGet, path: "/proxy/echo", header: http.Header{"Large": {strings.Repeat("~", 20_000)}}})
}

func TestOrdinaryRequestsGetTheAnswersOfGosServer(t *testing.T) {
	t.Parallel()
	root, noise := t.TempDir(), make([]byte, 300_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	require.NoError(t, os.Mkdir(filepath.Join(root, "folder"), 0o700))
	for name, content := range map[string]string{
		"empty.txt": "", "small.txt": "small", "4096.txt": strings.Repeat("a", 4096), "4097.txt": strings.Repeat("a", 4097),
		"large.txt": strings.Repeat("a line\n", 200_000), "noise": string(noise), "page": "<html>" + strings.Repeat("p", 5000),
	} {
		require.NoError(t, os.WriteFile(filepath.Join(root, name), []byte(content), 0o600))
	}
	behind := httptest.NewServer(backend())
	defer behind.Close()
	cert, key, roots := rig.SelfSigned(t, "site")
	site := fmt.Sprintf(ordinarySite, root, behind.Listener.Addr(), rig.Port(rig.Addr(t)))

	start := func(goServer bool) (c *rig.Caddy, urls []string) {
		plain, secure := rig.Addr(t), rig.Addr(t)
		sites := fmt.Sprintf("http://:%s {%s}\nhttps://:%s {\ntls %s %s%[2]s}\n", rig.Port(plain), site, rig.Port(secure), cert, key)
		return rig.StartCaddy(t, rig.Config{Sites: sites, GoServer: goServer}), []string{"http://" + plain, "https://" + secure}
	}
	_, theirs := start(true)
	wrapped, ours := start(false)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, Protocols: new(http.Protocols), DisableCompression: true, ExpectContinueTimeout: patience}
	transport.Protocols.SetHTTP2(true)
	transport.Protocols.SetUnencryptedHTTP2(true)
	defer transport.CloseIdleConnections()
	client := &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}

	for i := range ours {
		require.Equal(t, "small", ordinaryRequest{method: http.MethodGet, path: "/small.txt"}.send(t, client, ours[i]).Body)
		require.Positive(t, wrapped.Metric("caddy_etcd_connections"))
		for _, r := range ordinaryRequests() {
			require.Equal(t, r.send(t, client, theirs[i]), r.send(t, client, ours[i]), "%s %s%s, with %.100v and %d bytes", r.method, ours[i], r.path, r.header, r.body)
		}
	}
}
