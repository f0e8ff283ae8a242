package discovery

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzParseV2(f *testing.F) {
	const link = "/0123456789abcdef0123456789abcdef"
	f.Add("GET", link+"/_config/size", "quorum=false&recursive=false&sorted=false", "")
	f.Add("GET", link, "recursive=true&wait=true&waitIndex=7", "")
	f.Add("PUT", link+"/8e9e05c52164694d", "prevExist=false", "value=a%3Dhttp%3A%2F%2F127.0.0.1%3A2380")
	f.Add("DELETE", link+"/1/", "", "")
	f.Add("PUT", link+"/_config/size", "ttl=5", "value=9")
	f.Add("GET", link+"/../x", "wait=%zz", "")
	f.Fuzz(func(t *testing.T, method, path, query, body string) {
		req, err := parseV2(method, path, query, body)
		if err != nil {
			require.True(t, slices.ContainsFunc(verdicts, func(v verdict) bool { return errors.Is(err, v.kind) }), "%v has no status", err)
			return
		}
		require.Regexp(t, tokenPattern, req.token)
		require.True(t, strings.HasPrefix(strings.TrimLeft(path, "/"), req.token))
		require.NotContains(t, req.member, "/")
		require.GreaterOrEqual(t, req.waitIndex, int64(0))
		switch method {
		case http.MethodGet, http.MethodHead:
			require.Contains(t, []string{"read", "wait"}, req.operation)
		default:
			require.Equal(t, map[string]string{http.MethodPut: "register", http.MethodDelete: "free"}[method], req.operation)
			require.NotEmpty(t, req.operation)
			require.NotEmpty(t, req.member, "only a member can be written")
			require.False(t, req.size)
		}
	})
}
