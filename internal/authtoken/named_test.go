package authtoken

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/metadata"
)

func TestTheFormatOfANamedTokenIsFixed(t *testing.T) {
	require.Equal(t, "abcdef.12~1~YWxpY2U", WithName("abcdef.12", "alice"))
}

func FuzzANameTravelsBesideItsToken(f *testing.F) {
	f.Add("abcdef.12", "alice")
	f.Add("Bearer abcdef.12~1~Ym9i", "a.b~1~\xff")
	f.Fuzz(func(t *testing.T, token, user string) {
		// etcd's own tokens do not end in a part of the mark.
		if Bare(token) == "" || strings.HasSuffix(Bare(token), "~1") {
			return
		}
		named, md := WithName(token, user), metadata.Pairs("authorization", "other", nameKey, "other")
		require.Equal(t, user, NameIn(named))
		Put(md, named)
		require.Equal(t, []string{Bare(token)}, md["token"])
		joined, _ := In(md)
		require.Equal(t, named, joined)
	})
}
