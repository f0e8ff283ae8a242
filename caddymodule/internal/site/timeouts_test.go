package site

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/stretchr/testify/require"
)

// stalled serves one request behind a stallGuard, and returns what f did.
func stalled(body io.Reader, f func(http.ResponseWriter, *http.Request) error) error {
	idle, result := caddyhttp.IdleDeadline{Timeout: 50 * time.Millisecond}, make(chan error, 1)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Body = &caddyhttp.IdleTimeoutReader{ReadCloser: r.Body, Deadline: idle}
		w, done := GuardStalls(&caddyhttp.IdleTimeoutWriter{ResponseWriterWrapper: &caddyhttp.ResponseWriterWrapper{ResponseWriter: w}, Deadline: idle}, r)
		defer done()
		result <- f(w, r)
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	if resp, err := server.Client().Post(server.URL, "application/grpc", body); err == nil {
		defer resp.Body.Close()
	}
	return <-result
}

func TestAUnaryCallThatStallsIsCutOff(t *testing.T) {
	silent, never := io.Pipe()
	defer never.Close()
	require.Error(t, stalled(silent, func(_ http.ResponseWriter, r *http.Request) error {
		_, err := io.ReadAll(r.Body)
		return err
	}))
	require.Error(t, stalled(strings.NewReader("request"), func(w http.ResponseWriter, _ *http.Request) error {
		_, err := w.Write(make([]byte, 32<<20))
		return err
	}))
}

func TestWaitingForEtcdIsNotAStall(t *testing.T) {
	require.NoError(t, stalled(strings.NewReader("request"), func(_ http.ResponseWriter, r *http.Request) error {
		if _, err := io.ReadAll(r.Body); err != nil {
			return err
		}
		time.Sleep(200 * time.Millisecond)
		return r.Context().Err()
	}))
}
