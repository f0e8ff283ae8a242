package rig

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// probeTimeout keeps one unanswered poll from using up a whole wait.
const probeTimeout = 3 * time.Second

// A site is one HTTP server of a child.
type site struct {
	addr string
	// tls is nil for plain HTTP.
	tls *tls.Config
}

func (s site) url() string {
	if s.tls != nil {
		return "https://" + s.addr
	}
	return "http://" + s.addr
}

func (s site) do(timeout time.Duration, method, path string, header http.Header, body string) (int, string, error) {
	return fetch(timeout, s.tls, method, s.url()+path, header, body)
}

// Fetch returns the status and body of a request without TLS. Its headers are as for Header.
func Fetch(tb TB, method, url, body string, headers ...string) (int, string) {
	tb.Helper()
	status, reply, err := TryFetch(method, url, body, headers...)
	if err != nil {
		tb.Fatalf("%v", err)
	}
	return status, reply
}

// TryFetch is Fetch for any goroutine.
func TryFetch(method, url, body string, headers ...string) (int, string, error) {
	return fetch(2*patience, nil, method, url, Header(headers...), body)
}

// Header takes name, value, name, value.
func Header(pairs ...string) http.Header {
	header := http.Header{}
	for pair := range slices.Chunk(pairs, 2) {
		header.Set(pair[0], pair[1])
	}
	return header
}

// fetch never reuses a connection: the server may have restarted since.
func fetch(timeout time.Duration, config *tls.Config, method, url string, header http.Header, body string) (int, string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return 0, "", err
	}
	req.Header, req.Host = header, header.Get("Host")
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: config}}
	resp, err := client.Do(req)
	if err != nil {
		return 0, "", err
	}
	text, err := io.ReadAll(resp.Body)
	return resp.StatusCode, string(text), errors.Join(err, resp.Body.Close())
}

// probe returns the body of a prompt 200 answer.
func (s site) probe(path string) (body string, ok bool) {
	status, body, err := s.do(probeTimeout, http.MethodGet, path, http.Header{}, "")
	return body, err == nil && status == http.StatusOK
}

func (s site) answers(path string) bool {
	_, ok := s.probe(path)
	return ok
}

func (s site) metric(tb TB, selector string) float64 {
	tb.Helper()
	status, page, err := s.do(patience, http.MethodGet, "/metrics", http.Header{}, "")
	if err != nil || status != http.StatusOK {
		tb.Fatalf("GET %s/metrics: status %d, error %v", s.url(), status, err)
	}
	sum, err := sumMetric(page, selector)
	if err != nil {
		tb.Fatalf("GET %s/metrics: %v", s.url(), err)
	}
	return sum
}

// sumMetric adds up the samples of a Prometheus text page that match a selector
// of the form name or name{a="1",b="2"}. No match is 0, as for a counter that
// has not been used yet.
func sumMetric(page, selector string) (float64, error) {
	name, wanted := splitSeries(selector)
	var sum float64
	for line := range strings.Lines(page) {
		space := strings.LastIndexByte(line, ' ')
		if space < 0 || !strings.HasPrefix(line, name) {
			continue
		}
		if got, labels := splitSeries(line[:space]); got != name || !hasLabels(labels, wanted) {
			continue
		}
		value, err := strconv.ParseFloat(strings.TrimSpace(line[space:]), 64)
		if err != nil {
			return 0, fmt.Errorf("sample %q: %w", line, err)
		}
		sum += value
	}
	return sum, nil
}

func splitSeries(series string) (name, labels string) {
	name, labels, _ = strings.Cut(series, "{")
	return name, strings.TrimSuffix(labels, "}")
}

func hasLabels(labels, wanted string) bool {
	for pair := range strings.SplitAfterSeq(wanted, `",`) {
		pair = strings.Trim(pair, ", ")
		if pair != "" && !strings.Contains(","+labels+",", ","+pair+",") {
			return false
		}
	}
	return true
}
